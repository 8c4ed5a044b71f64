//! What no probe tells of a GPU: the driver's own figures, and PyTorch's totals in a process that is idle.

mod matching;
mod nvml;
mod torch;

pub use self::{
    matching::{add_driver_figures, uuid_text},
    nvml::{Nvml, PhysicalGpu},
    torch::torch_totals,
};
