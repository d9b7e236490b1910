"""Reading data: from a job's paths to files, to blocks of lines or rows, to samples."""
