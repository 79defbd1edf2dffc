"""From a kernel's sources to a loaded function: choose a language, translate it if need be, compile, and read it."""

from collections.abc import Mapping
from dataclasses import dataclass

from fuseline.backends.raw import Compiled, Dialect, Function, raw_platform
from fuseline.config import Config
from fuseline.errors import CompileError
from fuseline.kernels.raw import limits, translation
from fuseline.kernels.raw.c_kernels import read_c
from fuseline.kernels.raw.layouts import Declared
from fuseline.kernels.raw.preprocessor import Preprocessor
from fuseline.kernels.raw.ptx import read_ptx
from fuseline.kernels.raw.tokens import check_nesting
from fuseline.kernels.raw.translation.constants import COMMON
from fuseline.kernels.raw.wgsl import checked_tokens, read_wgsl, with_defines
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.log.records import lock

_ENDINGS = {"cuda": "cu", "opencl": "cl", "ptx": "ptx", "wgsl": "wgsl"}
_TRANSLATED = ("cuda", "opencl")


@dataclass(frozen=True, eq=False)
class Built:
    compiled: Compiled
    declared: Declared
    aliases: bool
    kernels: KernelCache
    config: Config

    @property
    def source(self) -> str:
        """As the compiler got it."""
        return self.compiled.source

    @property
    def function(self) -> Function:
        """The device holds it, so after a reset it is loaded again."""
        with lock:
            if (function := self.kernels.raw.get(self)) is None:
                platform = raw_platform(backend := self.kernels.backend)
                assert platform is not None
                with backend.active():
                    function = self.kernels.raw[self] = platform.load_raw(backend, self.compiled, self.config)
            return function


def _language(sources: Mapping[str, str], name: str, dialect: Dialect, device: object, config: Config) -> str:
    foreign = [x for x in _TRANSLATED if dialect.stand_in and x not in dialect.languages]
    taken = [*dialect.languages, *(foreign if config.translate_languages else ())]
    for language in (*config.preferred_languages, *taken):
        if language in taken and language in sources:
            return language
    offers = [" or ".join(dialect.languages), f"{' or '.join(foreign)} with translate_languages" * bool(foreign)]
    advice = f"it takes {', and '.join(filter(None, offers))}"
    if not any(offers):
        advice = "it takes no raw source (cuda, ptx, opencl or wgsl); write a fuseline.kernel, or name another device"
    raise CompileError(
        f"the kernel {name!r} is written in {' and '.join(sources)}, which {device} cannot run: {advice}"
    )


def _c_family(
    source: str, name: str, language: str, dialect: Dialect, kernels: KernelCache, config: Config
) -> tuple[Compiled, Declared]:
    assert dialect.stand_in is not None
    rewritten, file = language != dialect.stand_in, f"{name}.{_ENDINGS[language]}"
    macros = translation.macros(language) if rewritten else dialect.macros
    macros = {**COMMON, **macros} if language == "opencl" else macros
    settled: dict[int, bool] = {}
    while True:
        preprocessor = Preprocessor({**macros, **config.defines}, config.include_dirs, settled)
        text, symbol, found = preprocessor.run(source, file), name, None
        check_nesting(preprocessor.tokens)
        if rewritten:
            text, symbol, found = translation.translate(preprocessor.tokens, name, language, dialect.macros)
        else:
            if language not in dialect.languages:
                translation.refuse_hardware(preprocessor.tokens, name)
            text = "".join(f"#define {macro} {value}\n" for macro, value in config.defines.items()) + text
        text = dialect.prelude + text
        try:
            binary = kernels.binaries([text], config)[text]
            break
        except CompileError as error:
            if not (disputed := preprocessor.disputed(str(error))):
                raise
            settled |= disputed
    found = found or read_c(preprocessor.tokens, name, language)
    return Compiled(symbol, dialect.stand_in, text, binary, found.parameters), found


def build(sources: Mapping[str, str], name: str, kernels: KernelCache, config: Config) -> Built:
    """The back end is active, and has been configured."""
    backend, platform = kernels.backend, raw_platform(kernels.backend)
    dialect = platform.dialect(backend, config) if platform else Dialect(())
    language = _language(sources, name, dialect, backend.info, config)
    assert platform is not None
    text = sources[language]
    limits.CHARACTERS.check(len(text))
    with limits.room_to_recurse():
        if language in _TRANSLATED:
            compiled, found = _c_family(text, name, language, dialect, kernels, config)
        elif language == "ptx":
            found = read_ptx(text, name)
            compiled = Compiled(name, language, text, text.encode(), found.parameters)
        else:
            text = with_defines(text, config.defines, f"{name}.wgsl")
            tokens = checked_tokens(text, f"{name}.wgsl")
            dialect.validate(text)
            found = read_wgsl(tokens, name)
            compiled = Compiled(name, language, text, kernels.binaries([text], config)[text], found.parameters)
    built = Built(compiled, found, dialect.aliases, kernels, config)
    kernels.raw[built] = platform.load_raw(backend, compiled, config)
    return built
