# shellcheck shell=bash
# The part of the set-up that every tier of tests needs. Source it from the root of the repository.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
[ -z "${TEST_RUNSC:-}" ] || TEST_RUNSC=$(realpath -e "$TEST_RUNSC")

# Installs runsc and the base template. Call this after `hearth` has been built.
#
# No test fetches gVisor's release, so its URL is a closed port. Tests run on the runsc that TEST_RUNSC names, or else
# on the machine's own, or else on Debian's.
set_up_hearth() {
  HEARTH_GVISOR__BINARY=${TEST_RUNSC:-} HEARTH_GVISOR__RELEASE_URL=http://127.0.0.1:1 \
    "$target/debug/hearth" setup --minimal --runtime gvisor
}
