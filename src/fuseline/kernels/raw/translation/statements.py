"""Statements, and the declarations of variables. Each statement is marked with the line that it came from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fuseline.kernels.raw.declarations import Specifiers
from fuseline.kernels.raw.layouts import Space, Type, pointer
from fuseline.kernels.raw.preprocessor import line_mark
from fuseline.kernels.raw.tokens import Token, Unreadable
from fuseline.kernels.raw.translation.expressions import Value
from fuseline.kernels.raw.translation.library import Library

DYNAMIC = "dynamic_shared"  # No name of the program's ends so.


class Statements(Library):
    def specifiers(self) -> Specifiers:
        found = super().specifiers()
        if self.cuda and "volatile" in found.words:
            raise self.refused("'volatile' is not translated, since code that needs it relies on warps or on fences")
        found.type = replace(found.type, volatile=found.type.volatile or "volatile" in found.words)
        return found

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def variable(self, name: Token, type: Type, space: str = "private") -> Value:
        own = self.out.fresh(name.text or "unnamed")
        self.names[name.text] = found = Value(own, type, Space(space), variable=own * (space == "private"))
        return found

    def _declared(self, value: Value) -> str:
        aligned = value.type.kind == "array" and value.type.alignment > value.type.element.alignment
        return self.out.spell(value.type, value.text) + f" __attribute__((aligned({value.type.alignment})))" * aligned

    def _shared(self, name: Token, type: Type, given: Specifiers) -> None:
        if "extern" in given.words and type.kind == "array":
            self.names[name.text] = self.cast(Value(DYNAMIC, pointer(type.of, Space("local"))), pointer(type.of))
        elif not self.frame.kernel:
            raise Unreadable(name, f"the shared {name.text!r} is translated only if the kernel itself declares it")
        else:
            text = self.out.spell(type, self.variable(name, type, "local").text)
            keyword = "__local" if self.cuda else "__shared__"
            self.frame.shared.append(f"{keyword} {text} __attribute__((aligned({max(type.alignment, 16)})));")

    def _constant(self, name: Token, type: Type) -> None:
        """One outside any function. A number is put in wherever it is used, as an array's size needs."""
        if not (type.element.const and self.accept("=")) or type.element.kind == "pointer":
            why = f"{name.text!r} is outside any function, and only constants with values may be"
            self.withheld[name.text] = Unreadable(name, why)
            while self.peek().text not in (",", ";"):
                self.skip()
            return
        if type.kind == "number" and self.peek().text != "{":
            self.names[name.text] = self.cast(self.assignment(), type)
            return
        text, type = self.initialiser(type)
        keyword = "__constant" if self.cuda else "__constant__"
        self.out.definitions.append(
            f"{self.mark(name)}{keyword} {self._declared(self.variable(name, type, 'constant'))} = {text};"
        )

    def _private(self, name: Token, type: Type, given: Specifiers) -> str:
        if given.words & {"static", "extern"} and not type.element.const:
            raise Unreadable(name, f"the static variable {name.text!r} is not translated")
        value, text = self.variable(name, type), ""
        self.frame.divergence.uses.clear()
        if type.is_integer and type.const and self.peek(1).text != "{" and self.accept("="):
            given_value = self.cast(self.assignment(), type)
            value, text = value._replace(constant=given_value.constant), given_value.text
        elif self.accept("=") or (self.cuda and self.peek().text == "{"):
            text, type = self.initialiser(type)
            value = value._replace(type=type)
        self.names[name.text] = value
        if text:
            self.frame.divergence.assigned(value.variable)
        return f"{self._declared(value)}{' = ' * bool(text)}{text};"

    def declaration(self, name: Token, type: Type, given: Specifiers, inside: bool) -> str:
        """Of one name."""
        if not name.text:
            raise self.unexpected("a name")
        if "typedef" in given.words:
            self.names[name.text] = type
        elif "shared" in given.words or type.element.qualifier == "local":
            self._shared(name, type, given)
        elif inside:
            return self._private(name, type, given)
        else:
            self._constant(name, type)
        return ""

    def _declarations(self) -> str:
        given = self.specifiers()
        return " ".join(self.declaration(*self.declarator(given), given, inside=True) for _ in self.items(";"))

    def _until(self, closer: str, test: bool = False) -> str:
        self.frame.divergence.uses.clear()
        value = None if self.peek().text == closer else self.expression()
        self.expect(closer)
        return "" if value is None else self.condition(value) if test else value.text

    def _test(self) -> str:
        self.expect("(")
        return self._until(")", test=True)

    def _body(self) -> str:
        with self.nested(), self.scope():
            return self.block() if self.peek().text == "{" else f"{{\n{self._statement()}\n}}"

    def _for(self, hint: str) -> str:
        self.expect("(")
        with self.scope():
            start = self._declarations() if self.starts_type() else f"{self._until(';')};"
            with self.frame.divergence.within("loop") as deciding:
                test = self._until(";", test=True)
                deciding.update(self.frame.divergence.uses)
                return f"{{ {start}{hint} for (; {test}; {self._until(')')}) {self._body()} }}"

    def _while(self, keyword: str) -> str:
        with self.frame.divergence.within("loop") as deciding:
            if body := self._body() if keyword == "do" else "":
                self.expect("while")
            test = self._test()
            deciding.update(self.frame.divergence.uses)
            if not body:
                return f"while ({test}) {self._body()}"
            self.expect(";")
            return f"do {body} while ({test});"

    def _branch(self, keyword: str) -> str:
        test = self._test()
        with self.frame.divergence.within("branch" if keyword == "if" else keyword, self.frame.divergence.uses):
            text = f"{keyword} ({test}) {self._body()}"
            return f"{text} else {self._body()}" if keyword == "if" and self.accept("else") else text

    def _return(self, where: Token) -> str:
        text = "" if self.peek().text == ";" else self.converted(self.expression(), self.frame.result).text
        self.expect(";")
        self.frame.divergence.returns(where)
        return f"return {text};"

    def static_assertion(self) -> bool:
        where = self.peek()
        if not (self.cuda and self.accept("static_assert", "(")):
            return False
        if not self.constant():
            raise Unreadable(where, "this static_assert fails")
        while not self.accept(")", ";"):
            self.take()
        return True

    def mark(self, token: Token) -> str:
        return self.out.copy(line_mark(token.line, token.file))

    def _statement(self) -> str:
        token, hint = self.peek(), ""
        if token.text.startswith("#pragma unroll"):
            hint, token = (
                f"\n{self.take().text}\n" * bool(re.fullmatch(r"#pragma unroll( [1-9]\d*)?", token.text)),
                self.peek(),
            )
        self.frame.divergence.uses.clear()
        self.frame.changes.clear()
        if token.text == "{":
            return self._body()
        if self.accept("for"):
            text = self._for(hint + self.mark(token) * bool(hint))
        elif token.text in ("while", "do"):
            text = self._while(self.take().text)
        elif token.text in ("if", "switch"):
            text = self._branch(self.take().text)
        elif self.static_assertion():
            text = ";"
        elif token.text in ("case", "default"):
            label = f"case {self.known().text}" if self.take().text == "case" else "default"
            self.expect(":")
            text = f"{label}:;"
        elif self.accept("break", ";") or self.accept("continue", ";"):
            self.frame.divergence.jumps(token.text)
            text = f"{token.text};"
        elif self.accept("return"):
            text = self._return(token)
        else:
            text = self._declarations() if self.starts_type() else f"{self._until(';')};"
        return self.mark(token) + text

    def block(self) -> str:
        self.expect("{")
        found = []
        while not self.accept("}"):
            found.append(self._statement())
        return "\n".join(["{", *found, "}"])
