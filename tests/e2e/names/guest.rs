//! Debug files in containers, and files on overlayfs.

use std::fs;

use super::{NO_NAMES, assert_lacking, assert_whole, run};
use crate::support::{Sandbox, succeed};

/// Each program gets a root of its own, with the host's libraries. `outside` is the host's, and links there lead nowhere.
const CONTAINERS: &str = r#"
    here=$PWD libraries=lib/$(uname -m)-linux-gnu
    root() { mkdir -p $1/app $1/old $1/usr/lib/debug $1/$libraries $1/lib64; cp app.stripped $1/app/$1; }
    enter() {
        name=$1; way=$2; shift 2
        unshare --mount sh -ec "
            mount --bind $name $name; mount --bind /$libraries $name/$libraries
            cp -P /lib/ld-linux* $name/lib || :; [ ! -e /lib64 ] || mount --bind /lib64 $name/lib64; cd $name; $*
            if [ $way = chroot ]; then exec chroot . /app/$name wait; fi
            pivot_root . old; exec /app/$name wait" > /dev/null
    }
    visit() { (echo; sleep 2) | enter "$@"; }
    root by_id; mkdir -p by_id/usr/lib/debug/.build-id/ab; cp app.dbg by_id/store
    ln -s /store by_id/usr/lib/debug/.build-id/ab/cdef.debug
    visit by_id pivot true &
    root in_chroot; mkdir in_chroot/usr/lib/debug/app; cp app.dbg in_chroot/usr/lib/debug/app/
    visit in_chroot chroot true &
    root on_volume
    visit on_volume pivot "mount -t tmpfs none app; cp $here/app.stripped app/on_volume; cp $here/app.dbg app/" &
    root escaping; mkdir outside; cp app.dbg outside/; mkdir escaping/app/.debug
    ln -s $here/outside/app.dbg escaping/app/app.dbg; ln -s ../../../outside/app.dbg escaping/app/.debug/app.dbg
    visit escaping pivot true &
    wait"#;

/// The program is copied up before it runs, and while it does.
const OVERLAY: &str = r#"
    mkdir lower upper work merged
    for name in before during; do cp app lower/$name; done
    unshare --mount sh -ec "
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged
        chmod 700 merged/before; (echo; sleep 2) | merged/before wait > /dev/null &
        (echo; sleep 1; chmod 700 merged/during; echo; sleep 1) | merged/during wait > /dev/null; wait"
"#;

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn names_are_found_inside_a_container_and_on_an_overlay() {
    let sandbox = need!(Sandbox::in_guest());
    sandbox.build("chain.c", "app", &["-Wl,--build-id=0xabcdef"]);
    run(
        &sandbox,
        "objcopy --only-keep-debug app app.dbg; objcopy --strip-all --add-gnu-debuglink=app.dbg app app.stripped",
    );
    fs::write(sandbox.path("script"), format!("({OVERLAY}) &\n{CONTAINERS}")).unwrap();
    succeed(&mut sandbox.traced(&[], &["sh", "-e", "script"]));
    let report = sandbox.report();
    ["by_id", "in_chroot", "on_volume", "before", "during"]
        .iter()
        .for_each(|name| assert_whole(&report, name));
    assert_lacking(&report, "escaping", NO_NAMES, "app.dbg was not found");
}
