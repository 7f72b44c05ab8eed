TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
# What `make dist` and `make test-server` package. PROFILE=dev compiles sooner.
PROFILE := release
PROGRAMS := $(TARGET)/$(patsubst dev,debug,$(PROFILE))
PHASE := scripts/phase.sh
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -E)
# The guest agent's and the pool's native tests change users and mount file systems.
AS_ROOT := $(if $(SUDO),env CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(SUDO)')
EVERYTHING := --locked --workspace --all-targets
# `--all-targets` leaves this one out, since a plain `cargo test` must not run it.
E2E_TARGET := --locked --workspace --test e2e
# One at a time: they share one emulated host, and some look at everything on it.
E2E := cargo test $(E2E_TARGET) -- --test-threads=1
# The template comes first, since its build could use up the time of whichever test asked for it.
PYTEST := sh -c '$(PHASE) "python template" "$$SANDTREE_BIN" up --recipe python && exec "$$0" "$$@"' scripts/python-test.sh
AT_ONCE := $(MAKE) --no-print-directory SIDE_BY_SIDE=1 --old-file setup-dev --jobs

.PHONY: demo install dist test test-full chaos bench bench-search fuzz lint lint-rust lint-other setup setup-dev build tools
.PHONY: test-native test-vm test-vm-full test-python test-python-full test-install test-server
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
# Cargo would take make's number of jobs for its own.
export CARGO_MAKEFLAGS :=

demo: setup
	@$(PHASE) compile env CARGO_INCREMENTAL=0 cargo build --locked --package sandtree
	@$(PHASE) start $(TARGET)/debug/sandtree up
	@$(PHASE) demo env SANDTREE_BIN=$(TARGET)/debug/sandtree scripts/demo.sh
	@echo 'The daemon is still running. `$(TARGET)/debug/sandtree down` stops it.'

install: setup
	cargo install --locked --path crates/cli --target-dir $(TARGET)
	cargo install --locked --path crates/bench --target-dir $(TARGET)

dist:
	@$(PHASE) set-up scripts/setup.sh --dist
	@$(PHASE) compile cargo build --locked --profile $(PROFILE) --workspace --bins
	@$(PHASE) packages scripts/dist.sh $(PROGRAMS) $(TARGET)/dist

# An emulated host has one CPU, so two run at a time, and the other checks get what those leave.
test: setup-dev
	@$(AT_ONCE) 2 build lint-rust tools
	@$(AT_ONCE) 3 --old-file build --old-file tools test-vm test-python test-native lint-other

test-full: test
	@$(AT_ONCE) 2 --old-file build --old-file tools test-vm-full test-python-full test-install
	@$(MAKE) --no-print-directory test-server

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

test-vm: build tools
	@$(PHASE) "Rust tests on VMs" scripts/with-host.sh sh -c '$(E2E) --skip full:: && scripts/demo.sh'

test-vm-full: build tools
	@$(PHASE) "slow Rust tests on VMs" scripts/with-host.sh $(E2E) full::

test-python: build tools
	@$(PHASE) "Python tests on VMs" scripts/with-host.sh $(PYTEST)

test-python-full: build tools
	scripts/setup.sh --full
	@$(PHASE) "released programs" scripts/released.sh --build
	@qemu=$$(scripts/qemu.sh) && PATH=$$qemu:$$PATH $(PHASE) "slow Python tests with no shared host" \
		scripts/python-test.sh --no-daemon --full -m full
	@$(PHASE) "slow Python tests on VMs" scripts/with-host.sh $(PYTEST) --full -m full

test-install: setup-dev
	@$(PHASE) "cargo install of a path" tests/install.sh path
	@$(PHASE) "cargo install of a git URL" tests/install.sh git

# SYSTEMS picks from debian-12, debian-13, ubuntu-22.04 and ubuntu-24.04.
test-server: dist
	scripts/setup.sh --server
	@qemu=$$(scripts/qemu.sh) && $(PHASE) servers $(SUDO) env PATH="$$qemu:/usr/sbin:$$PATH" \
		target/python/venv/bin/python -B tests/server/main.py $(TARGET)/dist $(SYSTEMS)

chaos: build
	CHAOS_OPERATIONS=$(or $(OPERATIONS),1000) CHAOS_SEED=$(or $(SEED),1) scripts/with-host.sh $(E2E) --nocapture full::chaos

bench bench-search: export SANDTREE_BIN := $(TARGET)/release/sandtree

bench:
	@$(PHASE) set-up scripts/setup.sh --bench
	cargo build --locked --release --workspace --bins
	scripts/with-host.sh $(SANDTREE_BIN) bench $(ARGS)

bench-search: tools
	cargo build --locked --release --workspace --bins
	scripts/with-host.sh target/python/venv/bin/python python/tools/bench_search.py

fuzz: setup
	scripts/fuzz.sh
