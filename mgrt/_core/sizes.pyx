"""Integer expressions: the sizes of tensors, and the indices of kernels.

A `Dim` is a plain int or an `Expr`. An `Expr` is a polynomial, in one normal form, over atoms:
symbols, floor quotients and maxima. So `==` is structural: True means always equal, and False
means only "not known to be". Remainders and minima are written over the other two atoms, which
makes `(i // n) * n + i % n` cancel to `i` without a rule for it.
"""

cimport cython

from math import gcd, inf
from typing import Any

cdef frozenset NO_SYMBOLS = frozenset()


@cython.final
cdef class Atom:
    """`symbol` from `left` to `right` (None: unbounded), `floordiv` or `max` of the two."""

    cdef readonly str kind
    cdef readonly str name
    cdef readonly object left
    cdef readonly object right
    cdef frozenset symbols
    cdef str key  # orders and identifies atoms, the same in every process
    cdef bint is_index  # whether a loop variable occurs in it

    def __hash__(self):
        return hash(self.key)

    def __eq__(self, other):
        return self is other or (type(other) is Atom and self.key == (<Atom>other).key)

    def __lt__(self, Atom other not None):
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        """The atom as an expression."""
        return _from_atom(self)

    def __repr__(self):
        if self.kind == "symbol":
            return self.name
        if self.kind == "max":
            return f"max({self.left}, {self.right})"
        left, right = (
            side if type(side) is int or _atom_of(side) is not None else f"({side})"
            for side in (self.left, self.right)
        )
        return f"({left} // {right})"


@cython.final
cdef class Expr:
    """An integer that is not known until a program runs."""

    def __hash__(self):
        return self.hash

    def __eq__(self, other):
        if self is other:
            return True
        if type(other) is not Expr or self.hash != (<Expr>other).hash:
            return False
        return self.constant == (<Expr>other).constant and self.terms == (<Expr>other).terms

    def __bool__(self):
        raise TypeError(f"the size {self} has no truth value before the program runs")

    def __add__(self, other):
        return _add(self, other, 1) if _is_dim(other) else NotImplemented

    def __radd__(self, other):
        return _add(self, other, 1) if _is_dim(other) else NotImplemented

    def __sub__(self, other):
        return _add(self, other, -1) if _is_dim(other) else NotImplemented

    def __rsub__(self, other):
        return _add(other, self, -1) if _is_dim(other) else NotImplemented

    def __neg__(self):
        return _add(0, self, -1)

    def __mul__(self, other):
        return _multiply(self, other) if _is_dim(other) else NotImplemented

    def __rmul__(self, other):
        return _multiply(self, other) if _is_dim(other) else NotImplemented

    def __floordiv__(self, other):
        return _floordiv(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other):
        return _floordiv(other, self) if _is_dim(other) else NotImplemented

    def __mod__(self, other):
        return self - (self // other) * other if _is_dim(other) else NotImplemented

    def __rmod__(self, other):
        return other - (other // self) * self if _is_dim(other) else NotImplemented

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        return _atom_of(self)

    def __repr__(self):
        parts = [
            "*".join(([] if factor == 1 else [str(factor)]) + [repr(atom) for atom in atoms])
            for atoms, factor in self.terms
        ]
        if self.constant:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


cdef inline bint _is_dim(object value):
    return type(value) is int or type(value) is Expr


cdef Atom _atom_of(Expr expr):
    if len(expr.terms) == 1 and expr.constant == 0:
        atoms, factor = expr.terms[0]
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    return None


cdef str _key(object dim):
    if type(dim) is not Expr:
        return str(dim)
    cdef Expr expr = dim
    if expr.text is None:
        expr.text = "+".join([
            f"{factor}*" + "*".join([(<Atom>atom).key for atom in atoms])
            for atoms, factor in expr.terms
        ]) + f"+{expr.constant}"
    return expr.text


cdef Expr _new(tuple terms, object constant, frozenset symbols):
    cdef Expr expr = Expr.__new__(Expr)
    expr.terms = terms
    expr.constant = constant
    expr.symbols = symbols
    expr.hash = hash((terms, constant))
    return expr


cdef object _polynomial(dict factors):
    """The Dim with the given factor for each monomial; the empty monomial is the constant."""
    constant = factors.pop((), 0)
    cdef list terms = [term for term in factors.items() if term[1]]
    if not terms:
        return constant
    terms.sort()
    cdef frozenset symbols = NO_SYMBOLS
    for atoms, _ in terms:
        for atom in <tuple>atoms:
            symbols = symbols | (<Atom>atom).symbols
    return _new(tuple(terms), constant, symbols)


cdef tuple _terms(object dim):
    """All terms, with the constant as the empty monomial."""
    if type(dim) is not Expr:
        return (((), dim),) if dim else ()
    cdef Expr expr = dim
    return expr.terms + (((), expr.constant),) if expr.constant else expr.terms


cdef object _add(object left, object right, object scale):
    if type(left) is Expr and type(right) is not Expr:
        if not right:
            return left
        return _new((<Expr>left).terms, (<Expr>left).constant + scale * right, (<Expr>left).symbols)
    cdef dict factors = dict(_terms(left))
    for atoms, factor in _terms(right):
        factors[atoms] = factors.get(atoms, 0) + scale * factor
    return _polynomial(factors)


cdef void _accumulate(dict factors, object left, object right) except *:
    for left_atoms, left_factor in _terms(left):
        for right_atoms, right_factor in _terms(right):
            atoms = left_atoms + right_atoms
            if left_atoms and right_atoms:
                atoms = tuple(sorted(atoms))
            factors[atoms] = factors.get(atoms, 0) + left_factor * right_factor


cdef object _multiply(Expr left, object right):
    if type(right) is int and right == 1:
        return left
    cdef dict factors = {}
    _accumulate(factors, left, right)
    return _polynomial(factors)


cdef Expr _from_atom(Atom atom):
    return _new((((atom,), 1),), 0, atom.symbols)


cdef bint _has_index(object dim):
    for atoms, _ in _terms(dim):
        for atom in <tuple>atoms:
            if (<Atom>atom).is_index:
                return True
    return False


cdef Expr _compound(str kind, object left, object right):
    cdef Atom atom = Atom.__new__(Atom)
    atom.kind, atom.left, atom.right = kind, left, right
    atom.key = f"{kind}({_key(left)},{_key(right)})"
    atom.symbols = symbols_of(left) | symbols_of(right)
    atom.is_index = _has_index(left) or _has_index(right)
    return _from_atom(atom)


cdef Expr _symbol(str name, object lowest, object highest):
    cdef Atom atom = Atom.__new__(Atom)
    atom.kind, atom.name, atom.left, atom.right = "symbol", name, lowest, highest
    atom.key = f"{name!r}[{lowest},{_key(highest)}]"
    atom.is_index = highest is not None
    cdef Expr expr = _from_atom(atom)
    atom.symbols = expr.symbols = frozenset((expr,))
    return expr


def symbol(name: str, lowest: int | None = 0) -> Expr:
    """A run-time size of at least `lowest`. Symbols of equal name and range are the same."""
    return _symbol(name, lowest, None)


def axis(name: str, extent: int | Expr) -> Expr:
    """A loop variable that takes the values below `extent`."""
    return _symbol(name, 0, extent - 1)


def extent_of(Expr variable not None) -> int | Expr:
    """The `extent` that `axis` was given."""
    return _atom_of(variable).right + 1


def is_axis(Expr variable not None) -> bool:
    """Whether a symbol is a loop variable rather than a size."""
    return _atom_of(variable).is_index


cpdef frozenset symbols_of(object dim):
    """The sizes and axes that occur in `dim`."""
    return (<Expr>dim).symbols if type(dim) is Expr else NO_SYMBOLS


# Quotients and maxima


cdef tuple _divide(object dividend, object divisor):
    """Quotient and remainder of polynomial division by the divisor's leading term."""
    if type(divisor) is int:
        whole, rest = {}, {}
        for atoms, factor in _terms(dividend):
            if not atoms:
                whole[atoms], rest[atoms] = divmod(factor, divisor)
            elif factor % divisor == 0:
                whole[atoms] = factor // divisor
            else:
                rest[atoms] = factor
        return _polynomial(whole), _polynomial(rest)
    lead_atoms, lead_factor = max([(len(term[0]), term) for term in (<Expr>divisor).terms])[1]
    quotient = 0
    while True:
        for atoms, factor in _terms(dividend):
            others = list(atoms)
            for atom in lead_atoms:
                if atom in others:
                    others.remove(atom)
            if len(others) + len(lead_atoms) == len(atoms) and factor % lead_factor == 0:
                part = _polynomial({tuple(others): factor // lead_factor})
                quotient, dividend = quotient + part, dividend - part * divisor
                break
        else:
            return quotient, dividend


cdef object _floordiv(object dividend, object divisor):
    if type(divisor) is int:
        if type(dividend) is int or divisor == 0:
            return (dividend if type(dividend) is int else 0) // divisor
        if divisor < 0:
            return _floordiv(-dividend, -divisor)
    quotient, rest = _divide(dividend, divisor)
    if (type(rest) is int and rest == 0) or (nonnegative(rest) and nonnegative(divisor - 1 - rest)):
        return quotient
    if type(divisor) is not int:
        return quotient + _compound("floordiv", rest, divisor)

    cdef Atom inner
    for atoms, factor in (<Expr>rest).terms:
        # (a * g + b) // (g * c) is (a + b // g) // c, which helps when b // g is a constant.
        common = gcd(factor, divisor)
        if common > 1:
            high, low = _divide(rest, common)
            if nonnegative(low) and nonnegative(common - 1 - low):
                return quotient + _floordiv(high, divisor // common)
        # (a // b + c) // d is (a + b * c) // (b * d).
        inner = atoms[0]
        is_alone = factor == 1 and len(atoms) == 1
        if is_alone and inner.kind == "floordiv" and type(inner.right) is int:
            others = rest - _from_atom(inner)
            if type(others) is int:
                dividend = inner.left + inner.right * others
                return quotient + _floordiv(dividend, inner.right * divisor)
    return quotient + _compound("floordiv", rest, divisor)


cpdef object maximum(object left, object right):
    """The larger of two Dims."""
    if nonnegative(left - right):
        return left
    if nonnegative(right - left):
        return right
    if _key(right) < _key(left):
        left, right = right, left
    return _compound("max", left, right)


cpdef object minimum(object left, object right):
    """The smaller of two Dims."""
    return -maximum(-left, -right)


def ceil_div(dividend: int | Expr, divisor: int | Expr) -> Any:
    """The quotient of two Dims, rounded up: an int if both are."""
    return (dividend + divisor - 1) // divisor


def product(dims) -> int | Expr:
    """The product of Dims."""
    total = 1
    for dim in dims:
        total = total * dim
    return total


# Substitution


cpdef object substitute(object dim, dict values):
    """`dim` with each symbol that is a key of `values` replaced, all at once, and simplified."""
    if type(dim) is not Expr or values.keys().isdisjoint((<Expr>dim).symbols):
        return dim
    cdef dict factors = {(): (<Expr>dim).constant}
    cdef Py_ssize_t position
    for atoms, factor in (<Expr>dim).terms:
        for position in range(1, len(<tuple>atoms)):
            factor = factor * _substitute_atom(atoms[position], values)
        _accumulate(factors, factor, _substitute_atom(atoms[0], values))
    return _polynomial(factors)


cdef object _substitute_atom(Atom atom, dict values):
    if atom.kind == "symbol":
        (expr,) = atom.symbols
        return values.get(expr, expr)
    if values.keys().isdisjoint(atom.symbols):
        return _from_atom(atom)
    left, right = substitute(atom.left, values), substitute(atom.right, values)
    if atom.kind == "max":
        return maximum(left, right)
    # Only a tensor with no elements divides by zero, and then the quotient is never used.
    return 0 if type(right) is int and right == 0 else _floordiv(left, right)


cpdef object coefficient(object dim, Expr variable):
    """The `c` for which `dim` is `c * variable` plus terms without it, or None if there is none."""
    if variable not in symbols_of(dim):
        return 0
    cdef Atom target = _atom_of(variable)
    cdef dict factors = {}
    for atoms, factor in (<Expr>dim).terms:
        others = tuple([atom for atom in atoms if atom != target])
        if len(others) < len(atoms) - 1:
            return None
        for atom in others:
            if variable in (<Atom>atom).symbols:
                return None
        if len(others) < len(atoms):
            factors[others] = factor
    return _polynomial(factors)


# Bounds


cdef tuple _factor_out(Expr expr, Atom target):
    """(c, rest) with `expr == c * target + rest`."""
    cdef dict inside = {}, outside = {}
    for atoms, factor in _terms(expr):
        if target in atoms:
            position = atoms.index(target)
            inside[atoms[:position] + atoms[position + 1:]] = factor
        else:
            outside[atoms] = factor
    return _polynomial(inside), _polynomial(outside)


cdef object _over_axes(object dim, int sign):
    """A Dim without axes that bounds `dim` below (sign 1) or above (-1), or None."""
    cdef Atom atom
    while True:
        atom = None
        for atoms, _ in _terms(dim):
            for candidate in <tuple>atoms:
                if (<Atom>candidate).is_index:
                    atom = candidate
        if atom is None:
            return dim
        factor, rest = _factor_out(dim, atom)
        if nonnegative(factor):
            bound = _atom_over_axes(atom, sign)
        elif nonnegative(-factor):
            bound = _atom_over_axes(atom, -sign)
        else:
            return None
        if bound is None:
            return None
        dim = rest + factor * bound


cdef object _atom_over_axes(Atom atom, int sign):
    if atom.kind == "symbol":
        return atom.left if sign > 0 else atom.right
    left = _over_axes(atom.left, sign)
    if atom.kind == "max":
        right = _over_axes(atom.right, sign)
        return None if left is None or right is None else maximum(left, right)
    if left is None or _has_index(atom.right) or not nonnegative(atom.right):
        return None
    return _floordiv(left, atom.right)


cdef object _lowest_of_sizes(object dim):
    """A number that a Dim without axes never goes below."""
    if type(dim) is not Expr:
        return dim
    # Write each atom as its least value plus something nonnegative; then look at the signs.
    cdef dict factors = {(): (<Expr>dim).constant}
    cdef Atom atom
    for atoms, factor in (<Expr>dim).terms:
        for atom in atoms:
            if atom.kind == "symbol":
                least = -inf if atom.left is None else atom.left
            elif atom.kind == "max":
                least = max(lowest(atom.left), lowest(atom.right))
            elif type(atom.right) is int:
                least = lowest(atom.left)
                least = least if least == -inf else least // atom.right
            else:
                least = 0 if nonnegative(atom.left) and nonnegative(atom.right) else -inf
            if least == -inf:
                return -inf
            factor = factor * (_from_atom(atom) + least)
        _accumulate(factors, factor, 1)
    constant = factors.pop(())
    return constant if min(factors.values()) >= 0 else -inf


cpdef object lowest(object dim):
    """A number that `dim` never goes below; `-math.inf` if none is known."""
    if type(dim) is not Expr:
        return dim
    bound = _over_axes(dim, 1)
    best = -inf if bound is None else _lowest_of_sizes(bound)
    if best >= 0:
        return best
    # A remainder is small although its two terms are not: use b * (a // b) in (a - b, a].
    cdef Atom atom
    for atoms, _ in (<Expr>dim).terms:
        for atom in atoms:
            if atom.kind == "floordiv" and nonnegative(atom.right):
                factor, rest = _factor_out(dim, atom)
                multiple, left_over = _divide(factor, atom.right)
                if left_over == 0 and nonnegative(-multiple):
                    return max(best, lowest(rest + multiple * atom.left))
                if left_over == 0 and nonnegative(multiple):
                    return max(best, lowest(rest + multiple * (atom.left - atom.right + 1)))
    return best


cpdef bint nonnegative(object dim) except -1:
    """Whether `dim >= 0` is certain from the ranges of its symbols."""
    return lowest(dim) >= 0
