//! What this binary does in NCCL's place.

use std::fs::File;

use nccl_plugin_host::{Buffer, Plugin};

use crate::ranks::{ODD_HOST, until};

pub const MESSAGE: usize = 100_000;

pub fn play(role: &str) {
    match role {
        "nccl" | "rccl" => load_by_name(role),
        "rank" => obey(),
        "odd-rank" => {
            // SAFETY: the length is the name's.
            let status = unsafe { libc::sethostname(ODD_HOST.as_ptr().cast(), ODD_HOST.len()) };
            assert_eq!(status, 0);
            obey();
        }
        _ => panic!("no such role: {role}"),
    }
}

/// Prints the file that the loader chose.
fn load_by_name(host: &str) {
    let name = std::env::var("NCCL_NET_PLUGIN").unwrap();
    assert!(Plugin::load(&name).is_err(), "{name} itself was loaded");
    let plugin = Plugin::load(format!("lib{host}-net-{name}.so")).unwrap();
    assert_eq!(plugin.name(), std::env::var("NCCL_NET").unwrap());

    let mappings = std::fs::read_dir("/proc/self/map_files").unwrap();
    let mut files = mappings.filter_map(|mapping| mapping.unwrap().path().read_link().ok());
    let file = files.find(|file| file.to_string_lossy().ends_with("braid.so"));
    println!(
        "{}",
        file.unwrap().as_os_str().as_encoded_bytes().escape_ascii()
    );
}

/// A rank that is connected to itself. It answers each line of input once it has carried it out.
fn obey() {
    // `multiply` closes this, so that one of its files comes before the real report.
    let mut low_descriptor = Some(File::open("/dev/null").unwrap());
    let net = Plugin::load("libnccl-net-braid.so")
        .unwrap()
        .init()
        .unwrap();
    let (sender, receiver) = net.connect_to_self(0, 0).unwrap();
    let (source, target) = (Buffer::new(MESSAGE), Buffer::new(MESSAGE));
    let from = sender.register(&source).unwrap();
    let to = receiver.register(&target).unwrap();
    let mut listeners = Vec::new();
    for order in std::io::stdin().lines().map(Result::unwrap) {
        if let "listen" | "abandon" = &*order {
            let (mut listener, _) = net.listen(0).unwrap();
            if order == "abandon" {
                assert!(listener.accept().unwrap().is_none());
            }
            listeners.push(listener);
            println!("done");
            continue;
        }
        if order == "multiply" {
            drop(low_descriptor.take());
            for _ in 0..100 {
                // SAFETY: the name ends with a zero.
                assert!(unsafe { libc::memfd_create(c"braid-report".as_ptr(), 0) } >= 0);
            }
            println!("done");
            continue;
        }
        let mut receive = until("a receive is posted", || {
            receiver.irecv(&[to.all()]).unwrap()
        });
        if order == "transfer" {
            let mut send = until("a send is posted", || sender.isend(from.all()).unwrap());
            while !(send.is_done() && receive.is_done()) {
                if !send.is_done() {
                    sender.test(&mut send).unwrap();
                }
                if !receive.is_done() {
                    receiver.test(&mut receive).unwrap();
                }
            }
        }
        println!("done");
    }
    // A receive may still be open on these buffers.
    std::process::exit(0);
}
