from tests.cli.conftest import at, database, own_folders, toolwire

__all__ = ["at", "database", "own_folders", "toolwire"]
