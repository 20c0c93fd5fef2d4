# shellcheck shell=bash
# The scripts that run suites and benchmarks in the Soft-RoCE guest source this file.

if [ -n "${NCCL_BUILTIN_DIR:-}" ]; then NCCL_BUILTIN_DIR=$(realpath -e "$NCCL_BUILTIN_DIR"); fi
cd "$(dirname "$0")/.." || exit

# The guest caches our files, so it gets copies that no later build can change.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
copies=$scratch/suites
mkdir "$copies"

# copy_suite NAME   Builds a suite, and puts it, the library and the command in $copies.
# Selecting the whole workspace, as scripts/test does, keeps cargo from building with other features.
copy_suite() {
  local suite
  suite=$(cargo test --workspace --locked --test "$1" --no-run --message-format=json-render-diagnostics |
    sed -n "s|.*\"executable\":\"\([^\"]*/$1-[^\"/]*\)\".*|\1|p")
  cp "$suite" "$copies/$1"
  cp "${suite%/*}/libbraid.so" "${suite%/*}/../braid" "$copies"
}

# Builds the examples, and puts them where a suite in $copies looks for them.
copy_examples() {
  local example
  cargo build --workspace --locked --examples --message-format=json-render-diagnostics |
    sed -n 's|.*"executable":"\([^"]*/examples/[^"]*\)".*|\1|p' |
    while IFS= read -r example; do install -D -t "$copies/../examples" "$example"; done
}

in_guest() {
  RXE_VM_ENV="FAULTS_SEED FAULTS_COUNT FAULTS_LOG ${RXE_VM_ENV:-}" RXE_VM_TOPO=netns RXE_VM_TIMEOUT=${RXE_VM_TIMEOUT:-1200} \
    RXE_VM_MODULES="bridge nf_tables nft_meta_bridge nft_numgen sch_tbf tcp_diag ${RXE_VM_MODULES:-}" \
    scripts/rxe-vm "$@"
}
