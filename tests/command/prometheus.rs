//! A real Prometheus scrapes real ranks, and answers the dashboard's queries and the alerts.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};
use testkit::process::Process;
use testkit::{Case, cases, until};

use crate::layout::{Layout, outcome, quietly};
use crate::ranks::*;

const DASHBOARD: &str = include_str!("../../grafana/braid.json");
const DOCS: &str = include_str!("../../docs/monitoring.md");
const ALERTS: &str = include_str!("../../deploy/alerts.yml");
/// Loopback has no RDMA port, and paths within a host are not measured. Unit tests pin the names.
const NEED_A_NETWORK: [&str; 8] = [
    "braid_port_retries_total{",
    "braid_wire_seconds_total{",
    "braid_peer_wait_seconds_total{",
    "braid_application_wait_seconds_total{",
    "braid_lowest_path_rate_bytes_per_second{",
    "braid_lowest_flow_rate_bytes_per_second{",
    "braid_longest_path_delay_seconds{",
    "braid_highest_path_loss_ratio{",
];

pub fn cases() -> Vec<Case> {
    cases![needs needs_prometheus; it_scrapes_ranks_and_answers_every_query]
}

fn needs_prometheus() -> Option<&'static str> {
    let is_missing = |name| Command::new(name).arg("--version").output().is_err();
    let lacking = is_missing("prometheus") || is_missing("promtool");
    lacking.then_some("prometheus and promtool are not on PATH; scripts/test fetches them")
}

struct Prometheus {
    _process: Process,
    address: SocketAddr,
    /// When queries are evaluated; if empty, now.
    time: String,
}

impl Prometheus {
    fn start(layout: &Layout, target: SocketAddr) -> Self {
        let config = json!({"scrape_configs": [{
            "job_name": "braid",
            "scrape_interval": "200ms",
            "static_configs": [{"targets": [target]}],
        }]});
        fs::write(layout.root.join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = tool(layout, "prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.args(["--web.listen-address=127.0.0.1:0", "--log.format=json"]);
        let process = Process::capture(&mut command);
        let address = until("Prometheus is ready", || {
            let log = process.output();
            assert_eq!(process.exit_status(), None, "{log}");
            let mut lines = log.lines().flat_map(serde_json::from_str::<Value>);
            let listening = lines.find(|line| line["msg"] == "Listening on")?;
            let address = listening["address"].as_str().unwrap().parse().unwrap();
            log.contains("Server is ready").then_some(address)
        });
        Self {
            _process: process,
            address,
            time: String::new(),
        }
    }

    fn query(&self, expression: &str) -> Vec<Value> {
        let escaped: String = expression.bytes().map(|it| format!("%{it:02x}")).collect();
        let body = get(
            self.address,
            &format!("/api/v1/query?query={escaped}&time={}", self.time),
        );
        let answer: Value = serde_json::from_str(&body).expect(&body);
        assert_eq!(answer["status"], "success", "{expression}: {body}");
        answer["data"]["result"].as_array().unwrap().clone()
    }

    /// A misspelt metric or selector finds nothing, and a misspelt label is not in the result.
    fn assert_finds(&self, expression: &str, labels: &[&str]) {
        let values = [
            ("$instance", ".*"),
            ("$rank", "0"),
            ("$__rate_interval", "1m"),
            ("$__range", "1h"),
        ];
        let fill = |text: String, (variable, value)| text.replace(variable, value);
        let found = self.query(&values.into_iter().fold(expression.into(), fill));
        assert_eq!(
            found.is_empty(),
            NEED_A_NETWORK.iter().any(|it| expression.contains(it)),
            "{expression}"
        );
        for label in labels {
            let has_it = |series: &Value| series["metric"][label].is_string();
            assert!(found.iter().all(has_it), "{expression} has no {label}");
        }
    }
}

fn tool(layout: &Layout, name: &str) -> Command {
    let mut command = layout.command(name);
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command
}

fn it_scrapes_ranks_and_answers_every_query() {
    let layout = Layout::checkout("release");
    let [first, second] = ["tcp", "shm"].map(|transport| Rank::start(&layout, transport));
    let server = Server::start(&layout, &[&first, &second]);
    let mut prometheus = Prometheus::start(&layout, server.address);
    let page = quietly(metrics(&layout, &[&first, &second]).arg("--once"));
    lint(&layout, &page);

    // On a busy machine a later scrape may time out, and leave every series stale.
    prometheus.time = until(
        "both ranks have been scraped twice, as a rate needs",
        || {
            let both = "count(count by (pid) (braid_links and rate(braid_links[1m]))) == 2";
            let times = prometheus.query(&format!("max(timestamp(braid_links)) and {both}"));
            Some(times.first()?["value"][1].as_str()?.into())
        },
    );
    let sent = prometheus.query(r#"sum(braid_bytes_total{direction="send",rank="0"})"#);
    assert_eq!(sent[0]["value"][1], (2 * MESSAGE).to_string());
    let info = &prometheus.query("braid_rank_info")[0]["metric"];
    assert_eq!(info["program"], PROGRAM);

    check_dashboard(&prometheus);
    check_docs(&prometheus, &page);
}

fn lint(layout: &Layout, page: &str) {
    let file = layout.root.join("braid.prom");
    fs::write(&file, page).unwrap();
    let mut promtool = tool(layout, "promtool");
    promtool
        .args(["check", "metrics"])
        .stdin(File::open(file).unwrap());
    let (status, _, complaints) = outcome(&mut promtool);
    assert_eq!(status, Some(0), "{complaints}");
}

fn check_dashboard(prometheus: &Prometheus) {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let panels = list(&dashboard["panels"]).into_iter();
    let targets: Vec<_> = panels.flat_map(|panel| list(&panel["targets"])).collect();
    assert_eq!(targets.len(), DASHBOARD.matches(r#""expr""#).count());
    for target in targets {
        let legend = target["legendFormat"].as_str().unwrap_or_default();
        let labels = legend
            .split("{{")
            .filter_map(|it| Some(it.split_once("}}")?.0));
        prometheus.assert_finds(
            target["expr"].as_str().unwrap(),
            &labels.collect::<Vec<_>>(),
        );
    }
    for variable in list(&dashboard["templating"]["list"]) {
        if variable["type"] == "query" {
            let call = variable["query"].as_str().unwrap();
            let arguments = call
                .strip_prefix("label_values(")
                .unwrap()
                .trim_end_matches(')');
            let (selector, label) = arguments.rsplit_once(", ").unwrap();
            prometheus.assert_finds(selector, &[label]);
        }
    }
}

fn check_docs(prometheus: &Prometheus, page: &str) {
    for declaration in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        let name = declaration.split_once(' ').unwrap().0;
        assert!(DOCS.contains(&format!("`{name}`")), "the docs lack {name}");
    }
    // scripts/test-deploy tries the rules on made-up series, whose names must be those of real ones.
    let words = ALERTS.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("braid_")).collect();
    assert!(!names.is_empty());
    names
        .iter()
        .for_each(|name| prometheus.assert_finds(name, &[]));
}
