"""From a dump of real tensors to one diagnosis."""
