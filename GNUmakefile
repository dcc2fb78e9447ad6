# Each target installs what it lacks. docs/development.md has the details.

SHELL := bash
.NOTPARALLEL:
.PHONY: build guest testable setup demo test test-slow soak fuzz race precompile precompile-race lint generate check-generated lab lab-demo lab-matrix lab-suites lab-debian bench lab-bench kernel dist clean help

export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin
export PADDOCK_BIN := $(CURDIR)/bin/paddock
# Test binaries run from elsewhere, and would not find the checkout's kernel by themselves.
export PADDOCK_KERNEL ?= $(shell test ! -d .tools/kernel || echo "$$PWD/.tools/kernel")

# These reach the shell as typed, dollar signs and all.
override TESTS := $(value TESTS)
override CMD := $(value CMD)
export TESTS PKGS CMD ROWS FUZZTIME

# Builds, tests and linters all compile alike, and so share Go's cache.
export CGO_ENABLED := 0
export GOFLAGS += -trimpath

build: guest ## Build bin/paddock, with the supervisor, the guest agent and the gateway inside it
	go build -o bin/paddock ./cmd/paddock

guest: need-build
	go build -ldflags='-s -w' -o cmd/paddock/bin/ ./cmd/paddock-*

setup: ## Install what the demo, the tests and the lab need
	@rm -f .tools/*.failed
	@tools/setup demo test lab

demo: need-demo build bin/demo ## Run an agent under a private Nomad and Vault
	tools/as-root bin/demo

# The e2e tag only adds tests, so named packages need one pass.
test: testable ## Run the unit and end-to-end tests [TESTS=regexp] [PKGS=...]
	@tools/test $(if $(PKGS),,unit) e2e

test-slow: testable need-slow need-dist ## Run Docker, browsers and other clients in sandboxes, and large batches
	@TESTS=$${TESTS:-^TestSlow} PADDOCK_TEST_SLOWDOWN=$${PADDOCK_TEST_SLOWDOWN:-4} tools/test slow

soak: testable ## Run 2,000 tasks under Nomad and Vault while killing their parts
	@tools/test soak

fuzz: guest ## Run each fuzzer for a while [FUZZTIME=10s] [TESTS=regexp] [PKGS=...]
	@tools/fuzz

race: testable ## Run the unit tests under the race detector
	@tools/test race

# These fill Go's cache with what test and race need. The compiler is faster with more memory.
# For race, our own packages compile in half the time without inlining; tools/test has the same flags.
precompile: guest
	GOGC=400 go list -export -deps -test -tags e2e ./... gotest.tools/gotestsum >/dev/null

precompile-race: guest
	GOGC=400 CGO_ENABLED=1 go list -race -gcflags './...=-l -dwarf=false' -export -deps -test ./... >/dev/null

lint: need-lint guest ## Lint Go, shell, Python and JavaScript
	@tools/lint

generate: need-generate ## Regenerate the protocol code and the eBPF objects
	go generate ./...

check-generated: need-generate ## Check that generated files and go.mod are current
	@tools/check-generated

lab: testable ## Run the end-to-end tests, or CMD='...', on an emulated host with KVM
ifeq ($(CMD),)
	@GOTESTSUM_FORMAT=$${GOTESTSUM_FORMAT:-standard-verbose} tools/test lab
else
	@tools/as-root bin/lab bash -c "$$CMD"
endif

lab-demo: need-demo need-lab build bin/lab bin/demo ## Run the demo in the lab
	tools/as-root bin/lab bin/demo

lab-matrix: testable need-matrix ## Run the core tests in the lab on each kernel and filesystem [ROWS=regexp]
	@GOTESTSUM_FORMAT=$${GOTESTSUM_FORMAT:-testname} tools/matrix

lab-suites: testable ## Run the core of each suite, and a short soak, on Cloud Hypervisor in the lab [ROWS=regexp]
	@GOTESTSUM_FORMAT=$${GOTESTSUM_FORMAT:-standard-verbose} tools/suites

lab-debian: testable need-debian need-dist ## Install a release of the last commit on Debian 12 in the lab, as the manual says
	@GOTESTSUM_FORMAT=standard-verbose TESTS='^TestOnDebian$$' PKGS=./e2e/release tools/test slow

bench: need-demo need-bench build bin/bench ## Measure Paddock beside its peers [ROWS='start boot ...']
	@tools/as-root bin/bench $$ROWS

lab-bench: need-demo need-lab build bin/lab bin/bench ## Measure Cloud Hypervisor in the lab
	@tools/as-root bin/lab env PADDOCK_TEST_ISOLATIONS=cloud-hypervisor bin/bench $${ROWS:-boot cached restore vms freed}

kernel: need-kernel ## Compile a minimal guest kernel from the distribution's source
	@tools/kernel

dist: need-dist ## Write static archives, packages and their checksums to dist/
	@tools/dist

clean: ## Remove what was built, but keep .tools/
	rm -rf bin dist cmd/paddock/bin/paddock-*

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' GNUmakefile

testable: need-demo need-test need-lab build bin/lab

# Go knows best what is out of date, so these always run.
bin/demo: need-build
	go build -tags e2e -o $@ ./e2e/demo

bin/bench: need-build
	go build -o $@ ./e2e/bench
	go build -ldflags='-s -w' -o $@-idle ./e2e/bench/idle

bin/lab: need-build
	go build -ldflags='-s -w' -o $@ ./tools/lab

need-%:
	@tools/setup $*
