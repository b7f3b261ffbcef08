"""Calling a kernel on several ranks. Each is a process that takes orders from the judge, which is in none of them."""
