"""Dumps: files with the real tensors of one call.

| Job | Files |
|---|---|
| Making one in a training run | `capturing`, `in_graph` and `watching/`, over `calls`, `gradients` and `rerunning` |
| Writing one | `describing`, `origin`, `storing`, `writing` |
| Reading one | `reading`, `pickles`, `unzipped_format`, `paths` |
| Finding an op's arguments in it | `recognising`, `entries`, `index`, `spellings`, `nested`, `op_dump` |
"""
