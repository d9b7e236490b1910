"""A long run of a whole service through seeded faults. Run: python -m tools.soak"""
