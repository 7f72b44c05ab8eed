TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
# What `make dist` and `make test-server` package. PROFILE=dev compiles sooner.
PROFILE := release
PROGRAMS := $(TARGET)/$(patsubst dev,debug,$(PROFILE))
COMMA := ,
PHASE := scripts/phase.sh
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -E)
# Root has a home of its own.
DEMO_AS_ROOT := $(if $(SUDO),sudo -H --preserve-env=SANDTREE_HOME$(COMMA)SANDTREE_SOURCES)
# The guest agent's and the pool's native tests change users and mount file systems.
AS_ROOT := $(if $(SUDO),env CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(SUDO)')
EVERYTHING := --locked --workspace --all-targets
# `--all-targets` leaves this one out, since a plain `cargo test` must not run it.
E2E_TARGET := --locked --workspace --test e2e
# Cargo can't run it as root in namespaces of its own, so scripts/e2e.sh is told where it is.
ON_HOST := env SANDTREE_E2E="$$(cargo test $(E2E_TARGET) --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))$$/\1/p' | xargs realpath)" \
	scripts/with-host.sh
# These take minutes even in containers.
SLOWEST := local::an_emulated_home full::builds::twenty_images
# The template comes first, since its build could use up the time of whichever test asked for it.
PYTEST := sh -c '$(PHASE) "python template" "$$SANDTREE_BIN" up --recipe python && exec "$$0" "$$@"' scripts/python-test.sh
AT_ONCE := $(MAKE) --no-print-directory SIDE_BY_SIDE=1 --old-file setup-dev --jobs

.PHONY: demo install dist test test-full chaos bench bench-search fuzz lint lint-rust lint-other setup setup-dev build tools
.PHONY: test-native test-containers test-boundary test-vm test-python test-install test-server
.PHONY: test-containers-full test-vm-full test-python-full test-bench
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
# Cargo would take make's number of jobs for its own.
export CARGO_MAKEFLAGS :=

demo: setup
	@$(PHASE) compile env CARGO_INCREMENTAL=0 cargo build --locked --package sandtree
	@$(PHASE) start $(DEMO_AS_ROOT) $(TARGET)/debug/sandtree up
	@$(PHASE) demo $(DEMO_AS_ROOT) env SANDTREE_BIN=$(TARGET)/debug/sandtree scripts/demo.sh
	@echo 'The daemon is still running. `$(if $(SUDO),sudo )$(TARGET)/debug/sandtree down` stops it.'

install: setup
	cargo install --locked --path crates/cli --target-dir $(TARGET)
	cargo install --locked --path crates/bench --target-dir $(TARGET)

dist:
	@$(PHASE) set-up scripts/setup.sh --dist
	@$(PHASE) compile cargo build --locked --profile $(PROFILE) --workspace --bins
	@$(PHASE) packages scripts/dist.sh $(PROGRAMS) $(TARGET)/dist

# Each host runs one test at a time, and mostly waits.
test: setup-dev
	@$(AT_ONCE) 2 build lint-rust tools
	@$(AT_ONCE) 3 --old-file build --old-file tools test-containers test-python test-vm test-boundary test-native lint-other

test-full: test
	@$(AT_ONCE) 2 --old-file build --old-file tools test-vm-full test-python-full test-containers-full test-install
	@$(MAKE) --no-print-directory test-bench test-server

setup:
	@$(PHASE) set-up scripts/setup.sh

setup-dev:
	@$(PHASE) set-up scripts/setup.sh --dev

build: setup-dev
	@$(PHASE) compile cargo build $(EVERYTHING)
	@$(PHASE) "compile, end-to-end tests" cargo build $(E2E_TARGET)

tools: setup-dev
	@$(PHASE) QEMU scripts/qemu.sh >/dev/null
	@$(PHASE) "Python environment" scripts/python-env.sh

lint: lint-rust lint-other

# After the build, whose macros and build scripts it reuses.
lint-rust: build
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	@$(PHASE) clippy cargo clippy $(EVERYTHING) -- -D warnings
	@$(PHASE) "clippy, end-to-end tests" cargo clippy $(E2E_TARGET) -- -D warnings
	scripts/check-client-only.sh
	@$(PHASE) "clippy, client only" cargo clippy $(EVERYTHING) --no-default-features -- -D warnings

lint-other: setup-dev
	shellcheck .ci/run scripts/*.sh packaging/deb/p* $$(find crates rootfs tests -name '*.sh')
	@$(PHASE) "Python linters" nice scripts/python-lint.sh

test-native: build tools
	@$(PHASE) "Rust tests without VMs" $(AS_ROOT) cargo test --locked --workspace
	@$(PHASE) "Python tests without VMs" scripts/python-test.sh --no-daemon

test-containers: build tools
	@RECIPES=python $(PHASE) "Rust tests on containers" $(ON_HOST) \
		sh -c 'scripts/demo.sh && scripts/e2e.sh $(addprefix --skip ,full::bench $(SLOWEST))'

test-boundary: build tools
	@HOST=emulated-container $(PHASE) "the containers' boundary" $(ON_HOST) scripts/e2e.sh container::emulated::

test-vm: build tools
	@HOST=emulated $(PHASE) "journeys on Firecracker" $(ON_HOST) \
		sh -c 'scripts/e2e.sh --exact $$(cat tests/e2e/vm-journeys) && scripts/demo.sh'

test-python: build tools
	@RECIPES=python $(PHASE) "Python tests on containers" scripts/with-host.sh $(PYTEST) --full -m 'not slowest'

test-containers-full: build tools
	@POOL_GIB=12 $(PHASE) "slowest Rust tests on containers" $(ON_HOST) scripts/e2e.sh $(SLOWEST)
	@HOST=emulated-container $(PHASE) "containers on cgroup v2" $(ON_HOST) scripts/e2e.sh container:: emulated:: limits:: chaos::

# The benchmark refuses a busy machine, so nothing may run beside this.
test-bench: build tools
	scripts/setup.sh --bench
	@POOL_GIB=12 $(PHASE) "the benchmark's test on containers" $(ON_HOST) scripts/e2e.sh full::bench

test-vm-full: build tools
	@HOST=emulated $(PHASE) "Rust tests on Firecracker" $(ON_HOST) scripts/e2e.sh

test-python-full: build tools
	scripts/setup.sh --full
	@$(PHASE) "released programs" scripts/released.sh --build
	@qemu=$$(scripts/qemu.sh) && PATH=$$qemu:$$PATH $(PHASE) "slow Python tests with no shared host" \
		scripts/python-test.sh --no-daemon --full -m full
	@RECIPES='python cpp desktop go java node postgres rust' $(PHASE) "slowest Python tests on containers" scripts/with-host.sh $(PYTEST) --full -m slowest
	@HOST=emulated $(PHASE) "Python tests on Firecracker" scripts/with-host.sh $(PYTEST) --full -m 'not slowest'

test-install: setup-dev
	@$(PHASE) "cargo install of a path" tests/install.sh path
	@$(PHASE) "cargo install of a git URL" tests/install.sh git

# SYSTEMS picks from those of tests/server/systems.py.
test-server: dist
	scripts/setup.sh --server
	@qemu=$$(scripts/qemu.sh) && $(PHASE) servers $(SUDO) env PATH="$$qemu:/usr/sbin:$$PATH" \
		target/python/venv/bin/python -B tests/server/main.py $(TARGET)/dist $(SYSTEMS)

chaos: export CHAOS_OPERATIONS := $(or $(OPERATIONS),1000)
chaos: export CHAOS_SEED := $(or $(SEED),1)
chaos: build
	for host in $(or $(HOST),container emulated); do HOST=$$host $(ON_HOST) scripts/e2e.sh --nocapture full::chaos || exit; done

bench bench-search: export SANDTREE_BIN := $(TARGET)/release/sandtree

bench:
	@$(PHASE) set-up scripts/setup.sh --bench
	cargo build --locked --release --workspace --bins
	POOL_GIB=$(or $(POOL_GIB),16) scripts/with-host.sh $(SANDTREE_BIN) bench $(ARGS)

bench-search: tools
	cargo build --locked --release --workspace --bins
	scripts/with-host.sh target/python/venv/bin/python python/tools/bench_search.py

fuzz: setup
	scripts/fuzz.sh
