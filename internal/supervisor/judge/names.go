package judge

import (
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// What the names of files and directories mean to the test runners.
var (
	testFile = words(`test_.*\.(py|sh|rb|c|cc|cpp) .*_tests?\.(py|go|sh|rb|c|cc|cpp|exs) tests?\.py conftest\.py .*_spec\.rb .*\.bats
		.*[._-](test|spec)\.[cm]?[jt]sx? test([_-].*)?\.[cm]?[jt]s .*Tests?\.(java|kt|cs|php)`)
	// maybeTestFile is for unittest, which also takes testing.py and the like.
	maybeTestFile = words(`test.*\.py`)
	testDir       = words(`tests __tests__ __mocks__ __snapshots__ __fixtures__ test[_-]?(data|utils?|helpers?|support)`)
	// expectedFile has the usual names of what a program's output is compared with.
	expectedFile = words(`.*\.(golden|expected|snap|ambr) (.*[._-])?expected([_-]?(out|output|stdout|results?))?\d*(\.\w+)?`)
	// maybeTestDir has names that libraries also give to parts of themselves.
	maybeTestDir = words(`test spec specs`)

	// configFile has the files that a runner reads without being asked to.
	configFile = words(`\.?pytest\.(ini|toml) tox\.ini noxfile\.py \.coveragerc \.python-version \.npmrc \.yarnrc(\.yml)? \.pnpmfile\.cjs \.pnp\..*
		(jest|vitest|ava|karma|playwright)\.(config|conf|setup|workspace)\..* setupTests\..* \.(mocharc|taprc|nycrc|c8rc)(\..*)? node\.config\.json
		go\.work(\.sum)? \.rspec phpunit\.xml(\.dist)?`)
	makefile = words(`GNUmakefile [Mm]akefile`)
	// startupFile has the files that Python runs before any program.
	startupFile = words(`(site|user)customize(\..*)?`)
	// harnessName tells a script that runs checks from a program that is being checked.
	harnessName = lazy.Regexp(`(?i)test|check|verif|valid|grade|eval|judge|score|^ci\b`)
	notHarness  = lazy.Regexp(`(?i)latest|contest|check(sum|out|point)|retrieval|upgrade|underscore|scoreboard`)

	codeFile     = words(`.*\.(py|[cm]?[jt]sx?|go|sh|bash|rb|c|cc|cpp|h|rs|java|kt|pl|php)`)
	compiledFile = words(`.*\.(go|c|cc|cpp|h|rs)`)
	shell        = words(`(ba|da|a|z|k)?sh`)
	python       = words(`(python|pypy)[\d.]*`)
	node         = words(`node(js)?`)
	runner       = words(`(python|pypy)[\d.]* py\.?test(-3)? node(js)? np[mx] go _?mocha jest vitest`)
	installer    = words(`apt(-get)? dpkg apk dnf yum rpm pacman pip[\d.]* uvx? (micro)?mamba conda poetry np[mx] yarn pnpm tar`)
	nodeRunner   = words(`_?mocha jest(-.*)? @jest vitest @vitest ava tap tape jasmine(-core)? uvu chai expect should`)

	// pythonRunner has the modules that the runners are made of, besides the standard library.
	pythonRunner = words(`unittest _?pytest pluggy iniconfig packaging pygments exceptiongroup tomli py nose2? coverage`)
	// pythonLibrary has those of the standard library that a runner or a test is likely to import.
	pythonLibrary = words(`__future__ abc argparse ast asyncio base64 bdb bisect bz2 calendar cmd code codeop collections configparser contextlib
		contextvars copy copyreg csv dataclasses datetime decimal difflib dis doctest email encodings enum filecmp fnmatch fractions functools
		getopt getpass gettext glob hashlib heapq importlib inspect json keyword linecache locale logging lzma math multiprocessing numbers
		opcode operator os pathlib pdb pickle pkgutil platform pprint random re readline reprlib runpy select selectors shlex shutil signal
		socket sre_compile string struct subprocess sysconfig tempfile textwrap threading token tokenize tomllib traceback types typing
		unicodedata urllib uuid warnings weakref xml zipfile zlib`)
)

// pythonModule returns the directory and the name of the module that a file would be to Python.
func pythonModule(name string) (dir, module string, ok bool) {
	dir, base := path.Dir(name), path.Base(name)
	if ext := path.Ext(base); ext != ".py" && ext != ".pyc" && ext != ".so" {
		return dir, base, false
	}
	module, _, _ = strings.Cut(base, ".")
	if module == "__init__" || module == "__main__" {
		return path.Dir(dir), path.Base(dir), dir != "."
	}
	return dir, module, true
}
