//! TensorBoard's files of events: records of protocol buffers, each with the checksums of its length and of itself.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use polyreme_core::Result;
use prost::Message;

use crate::file::unwritable;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// A new file in a folder of them.
pub struct Events {
    path: PathBuf,
    file: File,
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl Events {
    /// TensorBoard then hides what earlier files there have from `first_step` on.
    pub fn create(folder: &Path, first_step: u64) -> Result<Self> {
        const START: i32 = 1;
        std::fs::create_dir_all(folder).map_err(|cause| unwritable(folder, cause))?;
        let time = now();
        let path = folder.join(format!("events.out.tfevents.{}.{:09}.polyreme", time.as_secs(), time.subsec_nanos()));
        let file = File::create_new(&path).map_err(|cause| unwritable(&path, cause))?;
        let mut events = Self { path, file };
        events.add(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        events.add(Event {
            step: first_step as i64,
            session_log: Some(SessionLog { status: START }),
            ..Event::default()
        })?;
        Ok(events)
    }

    /// Adds the numbers of a step, by their tags.
    pub fn write(&mut self, step: u64, numbers: impl IntoIterator<Item = (String, f64)>) -> Result<()> {
        let values =
            numbers.into_iter().map(|(tag, number)| Scalar { tag, simple_value: Some(number as f32) }).collect();
        self.add(Event { step: step as i64, summary: Some(Summary { values }), ..Event::default() })
    }

    fn add(&mut self, event: Event) -> Result<()> {
        let bytes = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let length = (bytes.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat();
        self.file.write_all(&record).map_err(|cause| unwritable(&self.path, cause))
    }
}
