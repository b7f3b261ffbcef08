"""Running tasks in other processes, so that a crash or a hang costs one case and not the run."""
