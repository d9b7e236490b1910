"""Without this file, any installed package that is also called `tests` would hide this folder."""
