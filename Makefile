# `make test` is what CI runs. docs/testing.md says what each part checks.

PREFIX ?= /usr/local
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
TOOLS := $(TARGET)/tools
HEADERS := $(TARGET)/shmem-headers
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SCRIPTS := .ci/run tools/setup tests/built $(wildcard tests/*/run) tests/guest/boot tests/hosts/enter \
	tests/shmem/endings ffi/shmem/oshcc benches/run benches/yardsticks/peer

# Bare-metal targets build `core` from source, through interfaces that cargo has not stabilised.
BARE := RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$$(realpath $(TOOLS)/rust-library)
BARE_FLAGS := --locked --release -Zbuild-std=core --target-dir $(TARGET)/bare
FIRMWARE := --manifest-path tests/firmware/Cargo.toml --target thumbv7em-none-eabihf
IMAGE := $(TARGET)/bare/thumbv7em-none-eabihf/release/doorbell-footprint
LOOM := RUSTFLAGS=--cfg=loom
LOOM_FLAGS := --locked -p doorbell-loom-tests --target-dir $(TARGET)/loom

# The bindings of the feature linked-verbs cannot be made with a newer one.
export LIBCLANG_PATH ?= /usr/lib/llvm-14/lib

# What `make test` runs of the conformance suite where that is slow.
BRIEF := connections:: endings::a_killed every_size_arrives what_is_put verbs:: --skip a_server_returns

.PHONY: all shmem-headers install test test-full setup lint-and-build lint test-rust loom footprint test-c test-shmem test-hosts test-aarch64 \
	test-verbs header bench bench-core
.NOTPARALLEL:

all: shmem-headers
	cargo build --locked --release -p doorbell-cli
	cargo rustc --locked --release -p doorbell-ffi --crate-type staticlib
	cargo rustc --locked --release -p doorbell-shmem --crate-type staticlib --features glue

shmem-headers:
	cargo run --locked -q -p doorbell-shmem-table --example shmem-headers "$(HEADERS)"

install: ROOT = $(DESTDIR)$(PREFIX)
install: all
	install -D -m 755 -t "$(ROOT)/bin" "$(TARGET)/release/doorbell" ffi/shmem/oshcc
	ln -sf doorbell "$(ROOT)/bin/oshrun"
	ln -sf oshcc "$(ROOT)/bin/oshc++"
	install -D -m 644 "$(TARGET)/release/libdoorbell_ffi.a" "$(ROOT)/lib/libdoorbell.a"
	install -D -m 644 "$(TARGET)/release/libdoorbell_shmem.a" "$(ROOT)/lib/libdoorbell-shmem.a"
	install -D -m 644 -t "$(ROOT)/include" ffi/include/doorbell.h "$(HEADERS)"/*.h
	install -D -m 644 -t "$(ROOT)/include/mpp" "$(HEADERS)"/mpp/*.h
	install -d "$(ROOT)/lib/pkgconfig"
	for name in doorbell doorbell-shmem; do \
		sed "s|@PREFIX@|$(abspath $(PREFIX))|; s|@VERSION@|$(VERSION)|; s|@NAME@|$$name|" ffi/doorbell.pc.in \
			>"$(ROOT)/lib/pkgconfig/$$name.pc"; \
	done

test: lint-and-build test-rust loom footprint test-c test-shmem test-hosts test-aarch64 test-verbs

test-full: FULL := --features doorbell-tests/full
test-full: BRIEF :=
test-full: test

setup:
	tools/setup "$(TOOLS)"

# Each leaves a core idle for long.
lint-and-build: setup
	$(MAKE) all & $(MAKE) lint; linted=$$?; wait $$! && exit $$linted

lint: setup
	cargo fmt --all --check
	cargo fmt --manifest-path tests/firmware/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(LOOM) cargo clippy $(LOOM_FLAGS) --all-targets -- -D warnings
	$(BARE) cargo clippy $(BARE_FLAGS) $(FIRMWARE) -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps
	shellcheck $(SCRIPTS)
	$(TOOLS)/python/bin/ruff check --no-cache --line-length 120 benches/yardsticks/compare
	$(TOOLS)/python/bin/mypy --strict --cache-dir $(TOOLS)/mypy benches/yardsticks/compare
	cppcheck -q --error-exitcode=1 --enable=warning,portability -I ffi/include \
		-DOVER='"over_doorbell.h"' ffi/examples ffi/shmem/examples ffi/shmem/glue.c tests/c tests/shmem benches

test-rust:
	cargo test --locked --workspace $(FULL)
	cargo test --locked -p doorbell-benches --benches
	cargo run --locked -q --example ping_pong
	cargo run --locked -q --example shared_log

loom:
	$(LOOM) cargo test $(LOOM_FLAGS)

footprint: setup
	$(BARE) cargo build $(BARE_FLAGS) -p doorbell-core --target riscv64imac-unknown-none-elf
	$(BARE) cargo rustc $(BARE_FLAGS) $(FIRMWARE) -- -Clink-arg=-T$(CURDIR)/tests/firmware/link.ld
	size -A $(IMAGE) | grep -E '^\.(text|stack|bss)'
	timeout 60 qemu-system-arm -M mps2-an386 -nic none -display none -semihosting -kernel $(IMAGE) </dev/null

test-c: setup
	tests/c/run

test-shmem: setup
	FEATURES=$(if $(FULL),full) tests/shmem/run

test-hosts: setup
	FEATURES=$(if $(FULL),full) CONFORMANCE_LINKS=hosts tests/hosts/run $(if $(BRIEF),tcp:: $(BRIEF))
	FEATURES=$(if $(FULL),full) CONFORMANCE_LINKS=hosts-ipv6 tests/hosts/run $(BRIEF)

test-aarch64: setup
	tests/aarch64/run --page-size 65536 $(BRIEF)
	$(if $(FULL),tests/aarch64/run)

test-verbs: setup
	tests/guest/run verbs-socket,verbs-both $(BRIEF)
	[ -z "$(FULL)" ] || tests/guest/run verbs-datagram,verbs-rdmacm
	tests/guest/run --loss 2 verbs-datagram $(BRIEF)
	tests/guest/run --linked verbs-rdmacm $(if $(BRIEF),every_size_arrives what_is_put)

header:
	UPDATE_HEADER=1 cargo test -p doorbell-ffi --test header drifted

bench:
	benches/run

bench-core:
	cargo bench --locked -p doorbell-benches
