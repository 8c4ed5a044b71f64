//! Stacks as real programs have them, and the frame that each is charged to.

use super::*;
use crate::model::made_up::{native, python};

/// The function of the stack's own line.
fn own(command: &str, patterns: &[&str], frames: &[Frame]) -> String {
    let process = Process { command: command.split(' ').map(Into::into).collect(), ..Process::default() };
    let patterns = Vec::from_iter(patterns.iter().map(|it| Regex::new(it).unwrap()));
    let stack = Vec::from_iter(0..frames.len() as u32);
    let line = OwnCode::new(frames, &[process], &patterns).line(&stack).unwrap();
    frame::function(&frames[line as usize])
}

fn with_file(frame: Frame, file: &str) -> Frame {
    Frame { file: Some(file.into()), line: Some(7), ..frame }
}

#[test]
fn python_packages_and_their_extensions_are_passed_over() {
    let stack = [
        native("c10::alloc_cpu", "/job/.venv/lib/python3.12/site-packages/torch/lib/libc10.so"),
        native("mkl_serv_allocate", "/home/a/miniforge3/lib/libmkl_core.so.2"),
        python("linear", "/job/.venv/lib/python3.12/site-packages/torch/nn/functional.py"),
        python("inner", "/home/a/miniforge3/lib/python3.12/contextlib.py"),
        python("__init__", "<string>"),
        python("evaluate", "/usr/src/app/train.py"),
        python("<module>", "/usr/src/app/main.py"),
    ];
    assert_eq!(own("python main.py", &[], &stack), "evaluate");
    assert_eq!(own("python main.py", &["nothing", "main.py"], &stack), "<module>");
    assert_eq!(own("python main.py", &["nothing"], &stack), "linear");
}

#[test]
fn where_all_is_installed_the_command_names_the_package() {
    let stack = [
        python("take", "/venv/lib/python3.12/site-packages/pandas/core/take.py"),
        python("handle", "/venv/lib/python3.12/site-packages/my_shop/api.py"),
        python("run", "/venv/lib/python3.12/site-packages/uvicorn/server.py"),
        python("<module>", "/venv/bin/uvicorn"),
    ];
    assert_eq!(own("/venv/bin/python /venv/bin/uvicorn my_shop.api:app", &[], &stack), "handle");
    assert_eq!(own("/venv/bin/python /venv/bin/my-shop", &[], &stack), "handle");
    assert_eq!(own("/venv/bin/python /venv/bin/uvicorn", &[], &stack), "take");
}

#[test]
fn an_installed_program_is_charged_past_its_libraries_and_wrappers() {
    let stack = [
        native("SSL_new", "/usr/lib/x86_64-linux-gnu/libssl.so.3"),
        native("zmalloc", "/usr/bin/redis-server"),
        native("createClient", "/usr/bin/redis-server"),
        native("main", "/usr/bin/redis-server"),
    ];
    assert_eq!(own("redis-server", &[], &stack), "createClient");
}

#[test]
fn libraries_that_are_linked_in_are_passed_over() {
    let app = |name| native(name, "/home/a/app");
    let crates = [app("serde_json::de::from_str"), app("<app::Row as app::Load>::load"), app("app::main")];
    assert_eq!(own("app", &[], &crates), "<app::Row as app::Load>::load");

    let lines = [
        app("sqlite3_open"),
        with_file(app("boost::asio::post"), "/usr/include/boost/asio/post.hpp"),
        with_file(app("from_str"), "/home/a/.cargo/registry/src/serde_json-1.0.1/src/de.rs"),
        with_file(app("serve"), "/home/a/server.cc"),
    ];
    assert_eq!(own("app", &[], &lines), "serve");
}

#[test]
fn a_jits_frames_are_known_by_their_names() {
    let generated = |name: &str| Frame { function: Some(name.into()), ..Frame::default() };
    let java = [
        native("os::malloc(unsigned long, MEMFLAGS)", "/opt/jdk-21/lib/server/libjvm.so"),
        native("Java_java_util_zip_Inflater_init", "/opt/jdk-21/lib/libzip.so"),
        generated("void java.util.zip.Inflater.<init>(boolean)"),
        generated("Interpreter"),
        generated("java.lang.String shop.Orders.unpack(byte[], int)"),
    ];
    assert_eq!(own("java", &[], &java), "java.lang.String shop.Orders.unpack(byte[], int)");
    assert_eq!(own("java", &[], &java[..2]), "Java_java_util_zip_Inflater_init");

    let node = [
        native("v8::ArrayBuffer::New", "/opt/node/bin/node"),
        generated("JS:~alloc node:buffer:389:30"),
        generated("JS:*read /app/node_modules/raw-body/index.js:162:21"),
        generated("JS:*upload /app/server.js:12:16"),
    ];
    assert_eq!(own("node", &[], &node), "JS:*upload /app/server.js:12:16");
}
