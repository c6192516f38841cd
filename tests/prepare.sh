# shellcheck shell=bash
# Installs what the full tier of tests and the benchmarks need, and puts it on PATH.
# Source it from the root of the repository.

. tests/runsc.sh

postgres_folder() { find /usr/lib/postgresql/*/bin -name initdb -printf '%h\n' 2>/dev/null | sort -V | tail -n 1; }

# First come the system's packages.
missing=()
[ -n "$(postgres_folder || true)" ] || missing+=(postgresql)
perl -MPod::Usage -e1 2>/dev/null || missing+=(perl)
command -v curl >/dev/null || missing+=(curl)
command -v qemu-system-x86_64 >/dev/null || missing+=(qemu-system-x86)
command -v fsck.erofs >/dev/null || missing+=(erofs-utils)
[ -x /sbin/mke2fs ] || missing+=(e2fsprogs)
dpkg -s libcurl4-openssl-dev >/dev/null 2>&1 || missing+=(libcurl4-openssl-dev)
command -v g++ >/dev/null || missing+=(g++)
command -v chromium >/dev/null || missing+=(chromium fonts-dejavu-core)
command -v npm >/dev/null || missing+=(npm)
command -v ip >/dev/null || missing+=(iproute2)
dpkg -s liblua5.3-0 libopentracing-c-wrapper0 >/dev/null 2>&1 || missing+=(liblua5.3-0 libopentracing-c-wrapper0) # For HAProxy.
dpkg -s libc-ares2 libevent-2.1-7 >/dev/null 2>&1 || missing+=(libc-ares2 libevent-2.1-7) # For PgBouncer.
command -v wrk >/dev/null || missing+=(wrk)
command -v openssl >/dev/null || missing+=(openssl)
[ -x /usr/bin/python3 ] || missing+=(python3)
for tool in git skopeo umoci zstd; do command -v $tool >/dev/null || missing+=("$tool"); done
dpkg -s busybox-static >/dev/null 2>&1 || missing+=(busybox-static)
python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
grep -qx ID=debian /etc/os-release || command -v mmdebstrap >/dev/null || missing+=(mmdebstrap)
[ "$(id -u)" = 0 ] || command -v newuidmap >/dev/null || missing+=(uidmap)
if [ ${#missing[@]} -gt 0 ]; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  echo "Installing ${missing[*]}" >&2
  $sudo apt-get update -q
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
fi

# The programs below are installed inside the target folder.
PATH="$PATH:$target/s3-server/bin:$target/test-tools/bin:$target/servers/usr/bin:$target/servers/usr/sbin:$target/kubernetes/bin"
PATH="$(postgres_folder):$PATH"

# Tests that need S3 start MinIO themselves, so that they can also stop it.
if ! command -v minio >/dev/null; then
  command -v micromamba >/dev/null || { echo "The tests need minio on PATH, or micromamba to install it with." >&2; exit 1; }
  micromamba create -qy -p "$target/s3-server" -c conda-forge minio-server
fi

# The test of the Helm chart installs it into a real API server.
if ! command -v kube-apiserver >/dev/null || ! command -v etcd >/dev/null || ! command -v helm >/dev/null; then
  command -v micromamba >/dev/null || { echo "The tests need kube-apiserver, etcd and helm, or micromamba." >&2; exit 1; }
  micromamba create -qy -p "$target/kubernetes" -c conda-forge kubernetes-server kubernetes-helm etcd
fi

# moto stands in for AWS's STS and Secrets Manager. The other packages are E2B's SDKs, AWS's runtime for Node, an
# OAuth server, the libraries that webhook senders sign with, and the tools that check the dashboard, traces and OpenAPI
# description.
export TEST_TOOLS="$target/test-tools"
wanted_tools=$(cat tests/requirements.txt tests/prepare.sh | sha256sum)
if [ "$wanted_tools" != "$(cat "$TEST_TOOLS/installed" 2>/dev/null)" ]; then
  python3 -m venv "$TEST_TOOLS"
  "$TEST_TOOLS/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$TEST_TOOLS" \
    @linear/sdk@104.2.0 @octokit/webhooks-methods@6.0.0 aws-lambda-ric@3.3.0 \
    e2b@2.52.0 node-api-headers@1 oidc-provider@8.8.1 playwright-core@1.64.1
  # The install script of aws-lambda-ric would also compile curl, which takes minutes. This builds only its addon.
  (
    cd "$TEST_TOOLS/node_modules/aws-lambda-ric"
    tar -xf deps/aws-lambda-cpp-*.tar.gz --strip-components=1
    sed 's/@PROJECT_VERSION_[A-Z]*@/0/' src/version.cpp.in >src/version.cpp
    touch include/{uv,v8,node}.h # The addon includes these headers, but uses only Node-API.
    g++ -w -shared -fPIC -Iinclude -I../node-addon-api -I../node-api-headers/include -o dist/rapid-client.node \
      src/{rapid-client.cc,runtime.cpp,logging.cpp,version.cpp} -lcurl
  )
  echo "$wanted_tools" >"$TEST_TOOLS/installed"
fi

# These servers are only unpacked, because installing their packages would start them as services.
for server in docker-registry haproxy nginx pebble pgbouncer prometheus; do
  command -v $server >/dev/null && continue
  mkdir -p "$target/servers"
  (cd "$target/servers" && apt-get download -q $server && dpkg-deb --extract ./"$server"_*.deb .)
done

# The tests of upgrades need each earlier version of the guest. If this clone has the history, each version is built
# from the last commit before GUEST_VERSION was raised.
export TEST_OLDER_GUESTS="$target/older-guests"
for raised in $(git log --format=%h -G'const GUEST_VERSION' -- guest/link/src/handshake.rs 2>/dev/null || true); do
  version=$(git show "$raised^:guest/link/src/handshake.rs" 2>/dev/null | grep -oP 'const GUEST_VERSION: u16 = \K\d+') || continue
  [ ! -e "$TEST_OLDER_GUESTS/$version" ] || continue
  rm -rf "$TEST_OLDER_GUESTS/source"
  mkdir -p "$TEST_OLDER_GUESTS/source"
  # The files get today's date (-m). With older dates, cargo would assume that it has already built them.
  git archive "$raised^" | tar -xmC "$TEST_OLDER_GUESTS/source"
  (
    cd "$TEST_OLDER_GUESTS/source"
    host=$(rustc --print host-tuple)
    RUSTFLAGS=-Ctarget-feature=+crt-static cargo build -q --locked -p hearth-guest --example hearth-guest --target "$host" --target-dir ../built
    cp "../built/$host/debug/examples/hearth-guest" "../$version"
  )
done
