"""Every patch that the judge applies to Triton."""
