"""The names that a function's code reads and assigns to, from its bytecode."""

from __future__ import annotations

import dis
from types import CellType, CodeType
from typing import Any

ANY_ATTRIBUTE = "*"

_ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME"}
_NAMED_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}
_ITEM_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_CELL_STORES = {"STORE_DEREF", "DELETE_DEREF"}
_READ_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_READ_ATTRIBUTE_BY_STRING = {"getattr", "hasattr"}


class Mentions:
    """Those of some code, and of the functions and classes that are defined in it."""

    def __init__(self, code: CodeType) -> None:
        self.attributes: set[str] = set()
        self.globals: list[str] = []
        self.stores: set[Any] = set()  # names, `list` for any item, and `CellType` for any cell
        self.imports: list[str] = []
        self.strings: set[str] = set()
        self.quoted_globals: set[str] = set()  # the strings of code that calls `globals`
        self.reads_environment = False
        self._add(code)

    def _add(self, code: CodeType) -> None:
        for instruction in dis.get_instructions(code):
            name, operand = instruction.opname, instruction.argval
            if name in _ATTRIBUTE_READS:
                self.attributes.add(operand)
            elif name in _GLOBAL_READS:
                self.globals.append(operand)
            elif name in _NAMED_STORES:
                self.stores.add(operand)
            elif name in _ITEM_STORES:
                self.stores.add(list)
            elif name in _CELL_STORES and operand in code.co_freevars:
                self.stores.add(CellType)
            elif name == "MATCH_CLASS":
                self.attributes.add(ANY_ATTRIBUTE)
            elif name == "IMPORT_NAME":
                self.imports.append(operand)
        for known in code.co_consts:
            if isinstance(known, CodeType):
                self._add(known)
        names, strings = set(code.co_names), {each for each in code.co_consts if type(each) is str}
        self.strings |= strings
        if "globals" in names:
            self.quoted_globals |= strings
        if names & _READ_ATTRIBUTE_BY_STRING:
            self.attributes |= strings
        if names & _READ_ANY_ATTRIBUTE:
            self.attributes.add(ANY_ATTRIBUTE)
        if names & {"environ", "getenv"}:
            self.reads_environment = True
