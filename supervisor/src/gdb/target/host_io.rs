//! Host I/O: read-only access to what [`crate::gdb::files`] offers.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use gdbstub::target::ext::host_io::*;

use super::supports;
use crate::gdb::proc_files;
use crate::gdb::session::Session;

impl Session {
    fn open_file(&self, descriptor: u32) -> HostIoResult<&File, Self> {
        self.files.opened(descriptor).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl HostIo for Session {
    supports! {
        support_open: HostIoOpenOps<'_, Self>,
        support_close: HostIoCloseOps<'_, Self>,
        support_pread: HostIoPreadOps<'_, Self>,
        support_fstat: HostIoFstatOps<'_, Self>,
        support_readlink: HostIoReadlinkOps<'_, Self>,
    }
}

impl HostIoOpen for Session {
    fn open(
        &mut self,
        name: &[u8],
        flags: HostIoOpenFlags,
        _: HostIoOpenMode,
    ) -> HostIoResult<u32, Self> {
        if flags.intersects(HostIoOpenFlags::O_WRONLY | HostIoOpenFlags::O_RDWR) {
            return Err(HostIoError::Errno(HostIoErrno::EROFS));
        }
        Ok(self.files.open(name, &mut self.debugger)?)
    }
}

impl HostIoClose for Session {
    fn close(&mut self, descriptor: u32) -> HostIoResult<(), Self> {
        self.files.close(descriptor).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl HostIoPread for Session {
    fn pread(
        &mut self,
        descriptor: u32,
        count: usize,
        offset: u64,
        buffer: &mut [u8],
    ) -> HostIoResult<usize, Self> {
        // Escaping may double the data, and the reply must still fit a packet.
        let count = count.min(buffer.len() / 2);
        Ok(self.open_file(descriptor)?.read_at(&mut buffer[..count], offset)?)
    }
}

impl HostIoFstat for Session {
    fn fstat(&mut self, descriptor: u32) -> HostIoResult<HostIoStat, Self> {
        let metadata = self.open_file(descriptor)?.metadata()?;
        // gdb takes two files with the same name, inode and time for one.
        Ok(HostIoStat {
            st_dev: metadata.dev() as u32,
            st_ino: metadata.ino() as u32,
            st_mode: HostIoOpenMode::S_IFREG | HostIoOpenMode::S_IRUSR,
            st_nlink: 1,
            st_uid: metadata.uid(),
            st_gid: metadata.gid(),
            st_rdev: 0,
            st_size: metadata.size(),
            st_blksize: metadata.blksize(),
            st_blocks: metadata.blocks(),
            st_atime: metadata.atime() as u32,
            st_mtime: metadata.mtime() as u32,
            st_ctime: metadata.ctime() as u32,
        })
    }
}

impl HostIoReadlink for Session {
    fn readlink(&mut self, name: &[u8], buffer: &mut [u8]) -> HostIoResult<usize, Self> {
        let target = proc_files::read_link(name, &self.debugger);
        let target = target.ok_or(HostIoError::Errno(HostIoErrno::ENOENT))?;
        let room = buffer.get_mut(..target.len());
        room.ok_or(HostIoError::Errno(HostIoErrno::ENAMETOOLONG))?.copy_from_slice(&target);
        Ok(target.len())
    }
}
