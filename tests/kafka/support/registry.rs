//! A real schema registry, and a mock for what that cannot do: GUIDs, faults and counting.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{Process, bash, free_port};

/// Returns its URL too.
pub async fn real_registry() -> (Process, String) {
    let port = free_port();
    let script = format!(
        "exec java -Xmx512m -Dquarkus.http.host=127.0.0.1 -Dquarkus.http.port={port} \
         -Dregistry.enable.sentry=false -jar .local/registry/*-runner.jar"
    );
    let process = Process::start(&mut bash(&script));
    process.prints("Listening on").await;
    (process, format!("http://127.0.0.1:{port}/apis/ccompat/v6"))
}

/// Runs a script of `tests/python`, and returns the objects that it has printed.
pub async fn python_witness(script: &str, arguments: &[&str]) -> Vec<Value> {
    let script = format!(
        r#"make -s -C tests/python && tests/python/.venv/bin/python -B tests/python/{script} "$@""#
    );
    let (succeeded, witness) = Process::run(bash(&script).args(arguments), b"").await;
    assert!(succeeded, "{}", witness.stderr());
    witness.objects()
}

pub fn framed(id: i32, payload: &[u8]) -> Vec<u8> {
    [&[0], &id.to_be_bytes()[..], payload].concat()
}

#[derive(Default)]
pub struct Answers {
    by_path: HashMap<String, Value>,
    /// The status of every answer.
    pub fault: Option<u16>,
    /// Each request's path, and its Authorization header.
    pub asked: Vec<(String, String)>,
}

pub struct MockRegistry {
    pub url: String,
    pub answers: Arc<Mutex<Answers>>,
    _task: AbortOnDropHandle<()>,
}

impl MockRegistry {
    pub async fn start() -> Self {
        let answer = async |State(answers): State<Arc<Mutex<Answers>>>, request: Request| {
            let mut answers = answers.lock().unwrap();
            let path = request.uri().path();
            let authorization = request.headers().get("authorization");
            let authorization = authorization.map_or("", |value| value.to_str().unwrap());
            answers.asked.push((path.into(), authorization.into()));
            let exact = answers.by_path.get(&request.uri().to_string());
            match (answers.fault, exact.or(answers.by_path.get(path))) {
                (Some(status), _) => (StatusCode::from_u16(status).unwrap(), String::new()),
                (None, Some(body)) => (StatusCode::OK, body.to_string()),
                (None, None) => (
                    StatusCode::NOT_FOUND,
                    json!({"error_code": 40403}).to_string(),
                ),
            }
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answers = Arc::<Mutex<Answers>>::default();
        let router = Router::new().fallback(answer).with_state(answers.clone());
        let task = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        let registry = Self {
            url,
            answers,
            _task: AbortOnDropHandle::new(task),
        };
        registry.set("/schemas/types", json!(["AVRO"]));
        registry
    }

    /// An answer for a path with a query wins over one for the path alone.
    pub fn set(&self, path: &str, body: Value) {
        self.answers
            .lock()
            .unwrap()
            .by_path
            .insert(path.into(), body);
    }

    pub fn add_avro(&self, id: i32, schema: Value) {
        self.set(
            &format!("/schemas/ids/{id}"),
            json!({"schema": schema.to_string()}),
        );
    }

    /// Makes the schema the subject's latest.
    pub fn register(&self, subject: &str, id: i32, schema_type: &str, text: &str) {
        let body = json!({"id": id, "subject": subject, "schemaType": schema_type, "schema": text});
        self.set(&format!("/schemas/ids/{id}"), body.clone());
        self.set(&format!("/subjects/{subject}/versions/latest"), body);
    }

    pub fn fail_with(&self, status: Option<u16>) {
        self.answers.lock().unwrap().fault = status;
    }

    pub fn requests_for(&self, path: &str) -> usize {
        let answers = self.answers.lock().unwrap();
        answers.asked.iter().filter(|asked| asked.0 == path).count()
    }
}
