//! An echo server and its clients, on tokio's threaded runtime.
#![cfg(test)]

use std::time::Duration;

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(3).enable_all().build()
}

async fn serve(listener: TcpListener) -> io::Result<()> {
    loop {
        let (mut from, mut to) = listener.accept().await?.0.into_split();
        tokio::spawn(async move { io::copy(&mut from, &mut to).await });
    }
}

async fn converse(mut stream: TcpStream) -> io::Result<()> {
    for number in 0..100 {
        stream.write_u32(number).await?;
        assert_eq!(stream.read_u32().await?, number);
    }
    Ok(())
}

#[test]
fn echoes() -> io::Result<()> {
    runtime()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(serve(listener));
        let mut clients = Vec::new();
        for _ in 0..20 {
            clients.push(tokio::spawn(converse(TcpStream::connect(address).await?)));
        }
        for client in clients {
            client.await??;
        }
        Ok(())
    })
}

#[test]
fn times_out() -> io::Result<()> {
    let never = std::future::pending::<()>();
    let wait = async { tokio::time::timeout(Duration::from_millis(20), never).await };
    assert!(runtime()?.block_on(wait).is_err());
    Ok(())
}
