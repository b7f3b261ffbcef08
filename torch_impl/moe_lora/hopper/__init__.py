"""The grouped products in CUDA C++, for bf16 on Hopper."""

from .launch import outer, project, project_back, takes_outer, takes_project

__all__ = ["outer", "project", "project_back", "takes_outer", "takes_project"]
