//! Layouts, views and owned tensors.

mod check;
mod layout;
mod owned;
mod views;

child_trials!(check, layout, owned, views);
