//! As much HTTP as a scrape needs: one request and one response on each connection.

use std::rc::Rc;

pub const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

pub struct Request {
    /// The error response, unless the request asks for the metrics.
    pub refusal: Option<Response>,
    pub wants_body: bool,
}

/// Clones share their bytes.
#[derive(Clone)]
pub struct Response {
    bytes: Rc<[u8]>,
    end_of_head: usize,
}

impl Request {
    /// Returns `None` while the request is incomplete.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        use httparse::{Error, Status};
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(bytes);
        let path = request.path.and_then(|target| target.split('?').next());
        let refusal = match parsed {
            Ok(Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
            Ok(Status::Partial) | Err(Error::TooManyHeaders) => Some((
                "431 Request Header Fields Too Large",
                "A request may have 8 KiB and 64 headers.\n",
            )),
            Err(_) => Some(("400 Bad Request", "This port speaks plain HTTP/1.\n")),
            Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => {
                Some(("405 Method Not Allowed", "Use GET.\n"))
            }
            Ok(_) if path != Some("/metrics") => {
                Some(("404 Not Found", "Braid's metrics are at /metrics.\n"))
            }
            Ok(_) => None,
        };
        Some(Self {
            refusal: refusal.map(|(status, advice)| Response::new(status, advice)),
            wants_body: request.method != Some("HEAD"),
        })
    }
}

impl Response {
    pub fn of(page: anyhow::Result<String>) -> Self {
        match page {
            Ok(page) => Self::new("200 OK", &page),
            Err(cause) => {
                let cause = crate::style::sanitize(&format!("{cause:#}"));
                Self::new("500 Internal Server Error", &(cause + "\n"))
            }
        }
    }

    fn new(status: &str, body: &str) -> Self {
        let head = format!(
            "HTTP/1.1 {status}\r\n\
             Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\n\
             X-Content-Type-Options: nosniff\r\n\
             Allow: GET, HEAD\r\n\
             Connection: close\r\n\r\n",
            body.len()
        );
        Self {
            end_of_head: head.len(),
            bytes: (head + body).into_bytes().into(),
        }
    }

    pub fn bytes(&self, with_body: bool) -> &[u8] {
        if with_body {
            &self.bytes
        } else {
            &self.bytes[..self.end_of_head]
        }
    }
}
