"""What any operator needs on the host: a life cycle, checks, device facts and a kernel cache."""

from api_base.base import APIBase

__all__ = ["APIBase"]
