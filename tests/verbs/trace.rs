//! `BRAID_TRACE` on verbs.

use serde_json::Value;
use testkit::rig::{Rig, infiniband};
use testkit::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![a_traced_link_takes_the_fast_path]
}

/// The fast path writes a message in one piece, and the slow path in chunks of at most 2 MiB.
fn a_traced_link_takes_the_fast_path() {
    const LEN: usize = 6 << 20;
    let directory = tempfile::tempdir().unwrap();
    let setting = ("BRAID_TRACE", directory.path().to_str().unwrap());
    let rig = Rig::start(&infiniband(), &[setting]);
    let source = rig.link().transfer(&[LEN]);
    let writes = rig.posts_from(source.as_ptr(), LEN);
    let lens: Vec<_> = writes.iter().map(|write| write.number("length")).collect();
    assert_eq!(lens, [LEN as u64]);
    drop(rig);

    let file = directory.path().read_dir().unwrap().next().unwrap();
    let trace = std::fs::read(file.unwrap().path()).unwrap();
    let events: Vec<Value> = serde_json::from_slice(&trace).unwrap();
    let args = |category: &str, phase: &str, key: &str| -> Vec<Value> {
        let is_wanted = |event: &&Value| event["cat"] == category && event["ph"] == phase;
        let wanted = events.iter().filter(is_wanted);
        wanted.map(|event| event["args"][key].clone()).collect()
    };
    assert_eq!(args("chunk", "b", "bytes"), [LEN]);
    assert_eq!(args("chunk", "e", "outcome"), [Value::Null]);
    assert_eq!(args("request", "e", "bytes"), [LEN, LEN]);
}
