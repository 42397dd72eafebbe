//! Attributes as OpenTelemetry's semantic conventions name them.

pub const SCHEMA_URL: &str = "https://opentelemetry.io/schemas/1.44.0";

pub const BATCH_COUNT: &str = "messaging.batch.message_count";
pub const CLIENT_ID: &str = "messaging.client.id";
pub const DESTINATION: &str = "messaging.destination.name";
pub const ERROR_TYPE: &str = "error.type";
pub const GROUP: &str = "messaging.consumer.group.name";
pub const MESSAGING_SYSTEM: &str = "messaging.system";
pub const OFFSET: &str = "messaging.kafka.offset";
pub const OPERATION_NAME: &str = "messaging.operation.name";
pub const OPERATION_TYPE: &str = "messaging.operation.type";
pub const PARTITION: &str = "messaging.destination.partition.id";
pub const RPC_METHOD: &str = "rpc.method";
pub const RPC_STATUS: &str = "rpc.response.status_code";
pub const RPC_SYSTEM: &str = "rpc.system.name";
