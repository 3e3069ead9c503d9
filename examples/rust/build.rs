//! Links the graph's library as its pkg-config file says. Set PKG_CONFIG_PATH to the published folder's pkgconfig/.
use std::process::Command;

fn main() {
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let found =
        Command::new("pkg-config").args(["--libs", "npuseal_erf_mask"]).output().expect("pkg-config cannot be run");
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    for flag in String::from_utf8_lossy(&found.stdout).split_whitespace() {
        let key = if flag.starts_with("-Wl,") { "link-arg" } else { "flags" };
        println!("cargo:rustc-{key}={flag}");
    }
}
