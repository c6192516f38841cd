# Gives an image what E2B's SDKs expect of every sandbox. The guest has added the account `user` already.

# Each entry is a program, its package on Debian and Alpine, and its package on Fedora and Arch.
missing=
missing_elsewhere=
for entry in bash:bash:bash curl:curl:curl git:git:git pgrep:procps:procps-ng ss:iproute2:iproute; do
  packages=${entry#*:}
  if ! command -v "${entry%%:*}" >/dev/null; then
    missing="$missing ${packages%:*}"
    missing_elsewhere="$missing_elsewhere ${packages#*:}"
  fi
done

install_missing() {
  if command -v apt-get >/dev/null; then
    apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends ca-certificates $missing
  elif command -v apk >/dev/null; then
    apk add --no-cache ca-certificates $missing
  elif dnf=$(command -v dnf || command -v microdnf || command -v yum); then
    $dnf install -y $missing_elsewhere
  elif command -v pacman >/dev/null; then
    pacman -Sy --noconfirm $missing_elsewhere
  else
    return 1
  fi
}

if [ -n "$missing" ] && ! install_missing; then
  echo "warning: these could not be installed, and ready checks may need them:$missing"
fi
if [ ! -x /bin/bash ]; then
  echo "E2B's SDKs run every command with /bin/bash; choose an image that has it" >&2
  exit 1
fi

sed -i '/^user:/s|:/bin/sh$|:/bin/bash|' /etc/passwd
mkdir -p /code /usr/local
find /code /usr/local -type d -exec chown user {} +
