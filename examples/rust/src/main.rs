//! erf-mask FOLDER: runs erf_mask, as published in FOLDER, from two threads with a handle each.
#![no_main]

use erf_mask::{Error, Graph, Mode};
use std::{env, path::PathBuf, thread};

const FRAME_BYTES: usize = 481;

fn run(mut graph: Graph, code: u8) -> Result<String, Error> {
    let mut output = [0; FRAME_BYTES];
    graph.infer(&[code; FRAME_BYTES], &mut output)?;
    let place = graph.stats()?.failure.map_or("on the NPU".into(), |why| format!("on the CPU, as {why}"));
    Ok(format!("{code} gives {} {place}", output[0]))
}

fn serve() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("usage: erf-mask FOLDER")?);
    let mut workers = Vec::new();
    for code in [96, 160] {
        let graph = Graph::open(&folder, Mode::Hybrid)?;
        workers.push(thread::spawn(move || run(graph, code)));
    }
    for worker in workers {
        println!("{}", worker.join().expect("a worker panicked")?);
    }
    Ok(())
}

// Rust's own start-up makes system calls that the virtual device's sandbox forbids. A board needs no such `main`.
#[no_mangle]
extern "C" fn main() -> i32 {
    serve().map_err(|error| eprintln!("{error}")).is_err().into()
}
