# make, then make install. Only the first needs cargo. docs/install.md says what lands where.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO ?= cargo
LDCONFIG ?= ldconfig
# Where the library and the command were built.
BUILT ?= $(or $(CARGO_TARGET_DIR),target)/release

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
prefix := $(shell realpath -ms -- "$(PREFIX)")
lib := $(shell realpath -ms --relative-to="$(PREFIX)" -- "$(LIBDIR)")
root := $(DESTDIR)$(prefix)
libdir := $(root)/$(lib)
docdir := $(root)/share/doc/nccl-braid
datadir := $(root)/share/nccl-braid
headers := $(wildcard include/*.h)
nccl := libnccl-net-braid.so
rccl := librccl-net-braid.so

refresh_loader = if [ -z "$(DESTDIR)" ] && [ "$$(id -u)" = 0 ]; then $(LDCONFIG); fi
fail = { echo "make: $(1)" >&2; exit 1; }

.PHONY: all install uninstall check-directories

all:
	@command -v $(CARGO) >/dev/null || $(call fail,Rust is missing: get it from https://rustup.rs)
	$(CARGO) build --release --locked

install: check-directories
	@[ -f "$(BUILT)/braid" ] && [ -f "$(BUILT)/libbraid.so" ] || \
	  $(call fail,there is no build in $(BUILT): run make first)
	install -D -m 755 "$(BUILT)/braid" "$(root)/bin/braid"
	install -D -m 644 "$(BUILT)/libbraid.so" "$(libdir)/$(nccl)"
	install -d "$(libdir)/nccl-braid"
	ln -sf $(nccl) "$(libdir)/$(rccl)"
	ln -sf ../$(nccl) "$(libdir)/nccl-braid/$(nccl)"
	ln -sf ../$(nccl) "$(libdir)/nccl-braid/$(rccl)"
	install -D -m 644 -t "$(root)/include" $(headers)
	install -D -m 644 packaging/nccl-braid.pc.in "$(libdir)/pkgconfig/nccl-braid.pc"
	sed -i -e 's|@PREFIX@|$(prefix)|' -e 's|@LIB@|$(lib)|' -e 's|@VERSION@|$(version)|' \
	  "$(libdir)/pkgconfig/nccl-braid.pc"
	install -D -m 644 -t "$(datadir)/grafana" grafana/braid.json
	install -D -m 644 -t "$(docdir)" README.md CHANGELOG.md CONTRIBUTING.md LICENSE-APACHE LICENSE-MIT NOTICE
	install -D -m 644 -t "$(docdir)/docs" docs/*.*
	install -D -m 644 -t "$(docdir)/deploy" deploy/*
	install -D -m 644 -t "$(docdir)/examples/c" examples/c/*.c
	$(refresh_loader)

uninstall: check-directories
	rm -f "$(root)/bin/braid" $(foreach header,$(headers),"$(root)/$(header)")
	rm -f "$(libdir)/$(nccl)" "$(libdir)/$(rccl)" "$(libdir)/pkgconfig/nccl-braid.pc"
	rm -rf "$(libdir)/nccl-braid" "$(datadir)" "$(docdir)"
	$(refresh_loader)

# The command finds the library by its own path, so it has to be in one of these.
check-directories:
	@case "$(PREFIX)" in /*) ;; *) $(call fail,PREFIX must be an absolute path: it is '$(PREFIX)');; esac
	@case "$(lib)" in lib | lib64 | lib/*-linux-gnu) ;; *) \
	  $(call fail,braid would not find its library in $(LIBDIR): set LIBDIR to lib or lib64 or lib/TRIPLET in $(prefix));; esac
