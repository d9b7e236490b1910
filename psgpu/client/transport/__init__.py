"""Getting a call to one server and its answer back, through failures, restarts and forks."""
