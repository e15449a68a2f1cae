from toolwire.history.repair import Repair

__all__ = ["Repair"]
