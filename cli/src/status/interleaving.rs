//! Keeps the JSON of many hosts apart when a launcher writes it all to one pipe.
//!
//! srun passes its tasks' output on in pieces of up to 1,024 bytes, in any order, and does not always
//! cut at a line's end. So under a launcher each line has exactly that length, and ends with the task's
//! rank in tabs and spaces. JSON ignores both the padding and the mark.

use std::collections::BTreeMap;

const LINE_BYTES: usize = 1024;
/// A mark begins with this number, so that the blanks which an editor leaves are not taken for one.
const MARK_START: u32 = 0b1001_0110;

/// Packs the lines of indented JSON into fewer, and marks each.
pub fn mark(json: &str, rank: u32) -> String {
    let ending = blanks(MARK_START) + &blanks(rank) + "\n";
    let mut lines = vec![String::new()];
    for part in json.lines().map(str::trim) {
        match lines.last_mut() {
            Some(line) if line.len() + part.len() + ending.len() <= LINE_BYTES => *line += part,
            _ => lines.push(part.into()),
        }
    }
    let pad = |line: String| {
        let len = line.len() + ending.len();
        " ".repeat(len.next_multiple_of(LINE_BYTES) - len) + &line + &ending
    };
    lines.into_iter().map(pad).collect()
}

/// Sorts lines by the task that wrote them, and returns each task's text.
pub fn separate(text: &str) -> Vec<String> {
    let (mut tasks, start) = (BTreeMap::<_, String>::new(), blanks(MARK_START));
    for line in text.lines() {
        let (label, rest) = split_label(line);
        let (json, mark) = rest.split_at(rest.trim_end().len());
        let mark = if mark.starts_with(&start) {
            mark
        } else {
            &mark[..0]
        };
        let task = tasks.entry((label, mark)).or_default();
        task.extend([json.trim_start(), "\n"]);
    }
    tasks.into_values().collect()
}

fn blanks(number: u32) -> String {
    format!("{number:b}").replace('1', "\t").replace('0', " ")
}

/// Splits off the label of `srun --label`, pdsh, clush or `mpirun --tag-output`.
fn split_label(line: &str) -> (&str, &str) {
    let start = line.find(['"', '{', '}']).unwrap_or(line.len());
    match line[..start].rfind(':') {
        Some(colon) => (line[..colon].trim(), &line[colon + 1..]),
        // An empty literal points nowhere, and comparing those is many times slower.
        None => line.split_at(0),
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
            assert!(text.lines().count() > 3 && text.lines().all(|it| it.len() == 1023));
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
