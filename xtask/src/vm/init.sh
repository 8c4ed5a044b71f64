#!/busybox sh
# The guest's first process. It makes the host's files its root, or those of $system if that is set, and hands over to the script that xtask wrote.
set -e
/busybox mkdir /bin
/busybox --install -s /bin
. /settings
for module in /modules/*; do
    [ ! -e "$module" ] || insmod "$module"
done

mkdir /host /new
mount -t virtiofs host /host
if [ -z "$system" ]; then
    mount --bind /host /new
else
    mount -t tmpfs -o mode=755 tmpfs /new
    mkdir -p /new/proc /new/sys /new/dev /new/run /new/tmp /new/var/cache /new/var/log /new/usr /new/etc
    mount --bind "/host$system/usr" /new/usr
    mount --bind "/host$system/etc" /new/etc
    ln -s usr/bin usr/sbin usr/lib /new
    [ ! -e "/host$system/lib64" ] || cp -a "/host$system/lib64" /new
fi
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
echo +memory +pids +cpu > /new/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir /new/run/host
mount --bind /host /new/run/host
mount -t tmpfs tmpfs /new/tmp
# --fast writes its library there.
mount -t tmpfs -o mode=755 tmpfs /new/var/cache

# /settings has set our arguments to the folders that the command needs. Mount any that the root lacks, or that the new /tmp hides.
for folder; do
    [ -e "/new$folder" ] || { mkdir -p "/new$folder" && mount --bind "/new/run/host$folder" "/new$folder"; }
done

ip link set lo up
cp /busybox /new/run/busybox
exec switch_root /new /bin/sh "$script"
