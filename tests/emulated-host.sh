# shellcheck shell=bash
# Has QEMU emulate a host with no network device, for tests that need KVM or a real init. Source it, call `make_root`,
# add files beneath $root, and call `boot`. What the host has printed is then in the file $console.

echo "Running in an emulated host. That shows behaviour, and says nothing about speed."
for program in qemu-system-x86_64 busybox cpio xz; do
  command -v $program >/dev/null || { echo "Install qemu-system-x86, busybox-static, cpio and xz-utils." >&2; exit 1; }
done
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
root=$work/root
console=$work/console
mkdir -p "$root/cache" "$work"/initramfs/{dev,modules,root}

# make_root BASE_TEMPLATE PROGRAM...
# The root filesystem is the base template, plus the programs and their libraries at the same paths as here.
make_root() {
  local base=$1 file
  shift
  tar -xf "$base" -C "$root" --exclude='./dev/*'
  cp "$base" "$root/cache"
  for file in "$@" $(ldd "$@" 2>/dev/null | grep -o '=> /[^ ]*' | cut -c4- | sort -u); do
    install -D "$file" "$root$(realpath "$(dirname "$file")")/$(basename "$file")"
  done
  install "$(command -v busybox)" "$root/busybox"
  ln "$root/busybox" "$root/usr/bin/busybox"
}

# add_module MODULES_FOLDER NAME
# Adds a kernel module to the initramfs, after the modules that it depends on.
add_module() {
  local file needed loaded=$work/initramfs/modules/$2.ko
  file=$(find "$1" -name "${2//[-_]/[-_]}.ko*")
  [ -n "$file" ] && [ ! -e "$loaded" ] || return 0
  xz -dcf "$file" >"$loaded"
  for needed in $(grep -aoP '\x00depends=\K[^\x00]*' "$loaded" | tr , ' '); do add_module "$1" "$needed"; done
  echo "/busybox insmod /modules/$2.ko" >>"$work/initramfs/init"
}

# boot KERNEL INIT...
# Runs the host until it powers off.
boot() {
  local kernel=$1 module
  shift
  mke2fs -qF -t ext4 -O ^has_journal -d "$root" "$work/disk" 16G >/dev/null

  cp "$root/busybox" "$work/initramfs"
  echo '#!/busybox sh' >"$work/initramfs/init"
  for module in virtio_pci virtio_blk kvm-amd; do add_module "$(dirname "$kernel")/modules" $module; done
  cat >>"$work/initramfs/init" <<EOF
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root $*
EOF
  chmod +x "$work/initramfs/init"
  (cd "$work/initramfs" && find . | cpio -o -H newc --quiet) >"$work/initrd"

  # cx16 is turned off because QEMU 7.2's cmpxchg16b can corrupt the CPU's flags, which crashes the kernel.
  timeout 2h qemu-system-x86_64 -M q35 -accel tcg -cpu EPYC,+svm,+npt,-cx16,check=off -smp "${TEST_EMULATED_CORES:-1}" -m 6G \
    -nodefaults -nic none -display none -no-reboot -serial stdio \
    -kernel "$kernel" -initrd "$work/initrd" -append "console=ttyS0 loglevel=1 oops=panic panic=-1 mitigations=off" \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" </dev/null | tee "$console"
}
