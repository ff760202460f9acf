use super::*;

fn shell(group: &ProcessGroup, script: &str) -> ProcessSpec {
    group.program("shell", "/bin/sh").flag("-c", script)
}

async fn printed(process: &Process, text: &str) {
    until(text, || async {
        ensure!(process.log() == text, "the log is {:?}", process.log());
        Ok(())
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_process_that_exits_while_starting_is_reported_with_the_end_of_its_log() {
    let group = ProcessGroup::new().unwrap();
    let spec = shell(&group, "echo first; seq 100; echo no such flag >&2; exit 3");
    let error =
        spec.ready_when(Probe::FileExists(group.scratch().join("never"))).start().await.err().unwrap();
    let error = error.to_string();
    assert!(error.starts_with("shell ended (exit status: 3)"), "{error}");
    assert!(error.ends_with("    100\n    no such flag") && !error.contains("first"), "{error}");
}

#[tokio::test]
async fn a_process_stops_gracefully_and_restarts() {
    let group = ProcessGroup::new().unwrap();
    let process = shell(&group, "trap 'exit 7' TERM; echo up; sleep 600 & wait").start().await.unwrap();
    printed(&process, "up\n").await;
    assert_eq!(process.stop().await.unwrap().code(), Some(7));
    process.restart().await.unwrap();
    printed(&process, "up\nup\n").await;
    assert_eq!(process.exit_status(), None);
    process.kill();
    assert_eq!(process.exit_status().unwrap().code(), None);
}

#[tokio::test]
async fn dropping_the_process_group_ends_grandchildren_and_removes_the_scratch_folder() {
    let group = ProcessGroup::new().unwrap();
    let scratch = group.scratch().to_owned();
    let (mut output, writer) = std::io::pipe().unwrap();
    let status =
        group.command("/bin/sh".as_ref()).unwrap().args(["-c", "sleep 600 &"]).stdout(writer).status();
    assert!(status.unwrap().success());
    drop(group);
    // The pipe ends only when the orphaned `sleep` has.
    assert_eq!(std::io::Read::read(&mut output, &mut [0]).unwrap(), 0);
    assert!(!scratch.exists());
}

#[test]
fn long_log_lines_are_cut_between_characters() {
    assert_eq!(tail(&"é".repeat(1000)), format!("    {}", "é".repeat(TAIL_WIDTH)));
}
