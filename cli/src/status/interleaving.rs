//! Keeps the JSON of many hosts apart when a launcher writes it all to one pipe.
//!
//! srun passes its tasks' lines on in any order, and cuts those longer than 1,024 bytes. So under a
//! launcher each line is short, and ends with the task's rank in tabs and spaces, which JSON ignores.

use std::collections::BTreeMap;

/// This leaves room for the rank, and for a label that the launcher adds.
const LINE_BYTES: usize = 900;

/// Packs the lines of indented JSON into fewer, and marks each.
pub fn mark(json: &str, rank: u32) -> String {
    let bits = format!("1{rank:b}").replace('1', "\t").replace('0', " ") + "\n";
    let (mut text, mut line_start) = (String::new(), 0);
    for part in json.lines().map(str::trim) {
        if text.len() > line_start && text.len() - line_start + part.len() > LINE_BYTES {
            text += &bits;
            line_start = text.len();
        }
        text += part;
    }
    text + &bits
}

/// Sorts lines by the task that wrote them, and returns each task's text.
pub fn separate(text: &str) -> Vec<String> {
    let mut tasks = BTreeMap::<_, String>::new();
    for line in text.lines() {
        let (label, rest) = split_label(line);
        let (json, mark) = rest.split_at(rest.trim_end().len());
        // An editor may leave spaces at the end of a line, but a mark begins with a tab.
        let mark = if mark.starts_with('\t') { mark } else { "" };
        let task = tasks.entry((label, mark)).or_default();
        task.extend([json, "\n"]);
    }
    tasks.into_values().collect()
}

/// Splits off the label of `srun --label`, pdsh, clush or `mpirun --tag-output`.
fn split_label(line: &str) -> (&str, &str) {
    let start = line.find(['"', '{', '}']).unwrap_or(line.len());
    match line[..start].rfind(':') {
        Some(colon) => (line[..colon].trim(), &line[colon + 1..]),
        None => ("", line),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn document(rank: u32) -> Value {
        json!({"rank": rank, "paths": Vec::from_iter((0..400).map(|it| json!({"at": [it, "a: b\t"]})))})
    }

    /// Takes one line of each task in turn.
    fn interleave(texts: &[String], label: fn(usize) -> String) -> String {
        let lines = (0..10_000).flat_map(|at| {
            let line = move |(task, text): (usize, &String)| {
                Some(label(task) + text.lines().nth(at)? + "\r\n")
            };
            texts.iter().enumerate().filter_map(line)
        });
        lines.collect()
    }

    fn parse(text: &str) -> Vec<Value> {
        let mut all: Vec<Value> = separate(text)
            .iter()
            .map(|it| serde_json::from_str(it).unwrap())
            .collect();
        all.sort_by_key(|it| it["rank"].as_u64());
        all
    }

    #[test]
    fn marked_lines_are_json_and_come_apart_again() {
        let documents: Vec<_> = (0..5).map(document).collect();
        let texts = Vec::from_iter((0..5).map(|rank| mark(&format!("{:#}", document(rank)), rank)));
        for (text, document) in texts.iter().zip(&documents) {
            assert_eq!(serde_json::from_str::<Value>(text).unwrap(), *document);
            assert!(text.lines().count() > 3 && text.lines().all(|it| it.len() < 1000));
        }
        assert_eq!(parse(&interleave(&texts, |_| String::new())), documents);
    }

    #[test]
    fn labelled_lines_need_no_mark() {
        let documents = [
            json!({"rank": 0, "a": [1, {"b": null}]}),
            json!({"rank": 1, "c": []}),
        ];
        let texts = documents.each_ref().map(|it| format!("{it:#}"));
        let labels: [fn(usize) -> String; 3] = [
            |it| format!("{it:3}: "),
            |it| format!("node-{it}.example: "),
            |it| format!("[1,{it}]<stdout>:"),
        ];
        for label in labels {
            assert_eq!(parse(&interleave(&texts, label)), documents);
        }
    }
}
