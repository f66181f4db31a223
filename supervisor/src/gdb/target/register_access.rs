//! Reads and writes one register of the thread that the client inspects.

use gdbstub::common::Tid;
use gdbstub::target::TargetResult;
use gdbstub::target::ext::base::single_register_access::SingleRegisterAccess;

use crate::gdb::registers::RegisterNumber;
use crate::gdb::session::Session;

impl SingleRegisterAccess<Tid> for Session {
    fn read_register(
        &mut self,
        _: Tid,
        number: RegisterNumber,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let values = self.register_values().map_err(drop)?;
        let value = values.get(number.0).ok_or(())?;
        buffer.get_mut(..value.len()).ok_or(())?.copy_from_slice(value);
        Ok(value.len())
    }

    fn write_register(
        &mut self,
        _: Tid,
        number: RegisterNumber,
        value: &[u8],
    ) -> TargetResult<(), Self> {
        Ok(self.set_registers([(number, value)]).map_err(drop)?)
    }
}
