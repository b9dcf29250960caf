//! The time and memory that a program takes, seen from outside.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::process::Command;
use tokio::time::sleep;

pub struct Cost {
    pub time: Duration,
    pub cpu: Duration,
    pub peak_kib: u64,
    pub log: String,
}

/// Runs a command that must succeed.
pub async fn cost(command: &mut Command) -> Result<Cost> {
    let started = Instant::now();
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let (pid, mut peak_kib, mut cpu) = (child.id().unwrap_or_default(), 0, Duration::ZERO);
    let mut ended = std::pin::pin!(child.wait_with_output());
    let output = loop {
        peak_kib = peak_kib.max(peak_memory_kib(pid).unwrap_or_default());
        cpu = cpu_time(pid).unwrap_or(cpu);
        tokio::select! {
            output = &mut ended => break output?,
            () = sleep(Duration::from_millis(20)) => {}
        }
    };
    let (time, log) = (started.elapsed(), String::from_utf8_lossy(&output.stderr).into_owned());
    ensure!(output.status.success(), "{}: {log}", output.status);
    Ok(Cost { time, cpu, peak_kib, log })
}

/// The high-water mark of resident memory, which only Linux reports here.
pub fn peak_memory_kib(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok())
}

/// In user and kernel mode together. Linux counts both in hundredths of a second.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    Some(Duration::from_millis(10 * times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<u64>>()?))
}
