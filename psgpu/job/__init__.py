"""Starting and watching a job's processes."""
