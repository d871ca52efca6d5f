"""Jobs that call the store directly, with a cause in a worker, a link, a server or the keys."""
