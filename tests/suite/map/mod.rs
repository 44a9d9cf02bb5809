//! Geometry, sites, kernel maps and pair lists.

mod geometry;
mod lattice;
mod pairs;
mod parts;
mod sites;
mod table;

child_trials!(geometry, lattice, pairs, parts, sites, table);
