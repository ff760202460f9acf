use super::*;

fn refusal(dir: &Path) -> String {
    HomeDir::claim(dir).err().expect("the folder should be refused").to_string()
}

fn used(dir: &Path) -> HomeDir {
    let home = HomeDir::claim(dir).unwrap();
    fs::write(home.file("env").unwrap(), "secret").unwrap();
    fs::write(home.log_file("etcd").unwrap(), "started").unwrap();
    home
}

#[tokio::test]
async fn a_folder_of_other_files_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("env"), "mine").unwrap();
    assert!(refusal(dir.path()).contains(r#"no sandbox created, such as "env""#));
    assert_eq!(down(dir.path()).await.unwrap(), DownOutcome::Absent);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(dir.path().join("env")).unwrap(), "mine");
}

#[test]
fn a_folder_in_use_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let _home = used(dir.path());
    assert!(refusal(dir.path()).contains("already running"));
    assert!(dir.path().join("env").exists());
}

#[tokio::test]
async fn stopping_keeps_the_logs_until_the_next_start() {
    let dir = tempfile::tempdir().unwrap();
    drop(used(dir.path()));
    assert_eq!(list_files(dir.path()).unwrap(), ["logs/etcd.log", "logs"]);
    // A process that another test is starting may hold a copy of the lock for an instant.
    let _home = until("the lock", || async { HomeDir::claim(dir.path()) }).await.unwrap();
    assert_eq!(list_files(dir.path()).unwrap(), ["logs"]);
}

#[tokio::test]
async fn down_stops_the_owner_and_removes_the_folder_it_made() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("sandbox");
    let home = used(&dir);
    let (found, ()) = tokio::join!(down(&dir), async move { home.stop_requested().await });
    assert_eq!(found.unwrap(), DownOutcome::Stopped);
    assert!(!dir.exists());
}

#[tokio::test]
async fn down_keeps_what_the_user_added() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("sandbox");
    drop(used(&dir));
    fs::write(dir.join("cluster9.kubeconfig"), "mine").unwrap();
    fs::write(dir.join("logs/mine.log"), "mine").unwrap();
    down(&dir).await.unwrap();
    let mut left = list_files(&dir).unwrap();
    left.sort();
    assert_eq!(left, ["cluster9.kubeconfig", "logs", "logs/mine.log"]);
}

#[tokio::test]
async fn down_removes_nothing_outside_the_folder_whatever_the_lock_file_says() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("sandbox");
    let precious = parent.path().join("precious");
    fs::create_dir(&dir).unwrap();
    fs::write(&precious, "mine").unwrap();
    std::os::unix::fs::symlink(parent.path(), dir.join(LOGS)).unwrap();
    fs::write(dir.join(LOCK_FILE), format!("../precious\nlogs/precious\n{}\n", precious.display())).unwrap();
    assert_eq!(down(&dir).await.unwrap(), DownOutcome::Cleaned);
    assert!(precious.exists());
}
