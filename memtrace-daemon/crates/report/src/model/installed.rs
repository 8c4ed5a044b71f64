//! Telling by its path whether a file was installed, and so is not the user's own.

use super::frame::base_name;

const SYSTEM_FOLDERS: &[&str] = &[
    "/usr/",
    "/lib/",
    "/lib64/",
    "/bin/",
    "/sbin/",
    "/nix/store/",
    "/gnu/store/",
    "/snap/",
    "/opt/rh/",
    "/opt/intel/",
    "/opt/rocm",
    "/opt/nvidia/",
    "/opt/hpcx/",
    "/opt/amazon/",
];

/// Container images keep the application here.
const SOURCE_FOLDERS: &[&str] = &["/usr/src/", "/usr/local/src/", "/usr/app/"];

/// Where package managers and build tools keep what they have fetched or generated.
const PACKAGE_FOLDERS: &[&str] = &[
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/node_modules/",
    "/.nvm/",
    "/cargo/registry/",
    "/.cargo/registry/",
    "/cargo/git/",
    "/.cargo/git/",
    "/pkg/mod/",
    "/.conan",
    "/vcpkg",
    "/_deps/",
    "/third_party/",
    "/.m2/",
    "/.gradle/",
    "/opt/spack/",
    "/torchinductor_",
    "/torch_extensions/",
    "/.triton/",
];

/// Whether the file belongs to the system or to a package manager.
pub fn is_installed(path: &str) -> bool {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    is_in(SYSTEM_FOLDERS) && !is_in(SOURCE_FOLDERS) || PACKAGE_FOLDERS.iter().any(|it| path.contains(it))
}

/// Whether it is a shared library and not a program.
pub fn is_shared_library(path: &str) -> bool {
    base_name(path).split('.').skip(1).any(|part| part == "so") || path.ends_with(".node")
}

/// Whether the program is there to run other people's code.
pub fn is_interpreter(path: &str) -> bool {
    let name = base_name(path).trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
    ["python", "java", "node", "nodejs", "ruby", "perl"].contains(&name)
}

/// The installed package that a Python file is in.
pub fn python_package(file: &str) -> Option<&str> {
    let (_, inside) = file.rsplit_once("-packages/")?;
    inside.split(['/', '.']).next()
}

/// The folder of the Python or the JVM that a file is part of. Under conda, pyenv or SDKMAN that can be anywhere, and
/// the libraries in it came with it.
pub fn installation(path: &str) -> Option<&str> {
    let at = match path.strip_suffix("/lib/server/libjvm.so") {
        Some(home) => home.len(),
        None => path.find("/lib/python3").filter(|_| python_package(path).is_none())?,
    };
    Some(&path[..at + "/lib/".len()])
}
