//! `braid status --json`: each rank's report, with what the command adds to it.

use anyhow::Result;
use serde_json::{Value, json};

use super::findings;
use super::view::View;

pub fn of(view: &View) -> Result<Value> {
    let mut ranks = Vec::new();
    for rank in &view.ranks {
        let mut value = serde_json::to_value(&rank.report)?;
        value["pid"] = json!(rank.pid);
        value["command"] = json!(rank.command);
        value["problem"] = json!(rank.problem);
        value["peers"] = json!(rank.peers());
        for (index, peer) in rank.peers().iter().enumerate() {
            let value = &mut value["peers"][index];
            for (index, path) in peer.paths.iter().enumerate() {
                value["paths"][index]["bytes_per_second"] = json!(view.rate(rank, peer, path));
            }
            for (index, stall) in peer.stalls.iter().enumerate() {
                let text = findings::sentence(view, rank, peer, stall);
                value["stalls"][index]["text"] = json!(text);
            }
        }
        ranks.push(value);
    }
    let time = view.time.duration_since(std::time::UNIX_EPOCH);
    Ok(json!({ "unix_time": time.unwrap_or_default().as_secs_f64(), "ranks": ranks }))
}
