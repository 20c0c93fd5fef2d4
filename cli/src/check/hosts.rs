//! The root's hold on all hosts, its own included. Every step is one order to each host and one reply.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agent::{Agent, Introduction, Order, STEP_TIMEOUT};
use crate::meeting::Channel;

/// Once one host has used up a step's time, the others' replies only have to be read.
const READING_TIME: Duration = Duration::from_millis(100);

pub struct Hosts {
    /// The error says why the host is no longer asked.
    channels: Vec<Result<Channel, String>>,
}

impl Hosts {
    /// Runs `lead` with this host as the first, and gives its outcome to all hosts.
    pub fn lead<T: Serialize>(
        own: Agent,
        command: &'static str,
        others: Vec<Channel>,
        lead: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let [ours, mut agents] = Channel::pair(command)?;
        let channels = [ours].into_iter().chain(others).map(Ok).collect();
        thread::scope(|scope| {
            scope.spawn(move || own.serve::<serde_json::Value>(&mut agents));
            // The channels close before the scope waits for our own agent, even after a panic.
            let mut hosts = Self { channels };
            let outcome = lead(&mut hosts);
            let finish = Order::Finish(match &outcome {
                Ok(outcome) => Ok(serde_json::to_value(outcome)?),
                Err(error) => Err(format!("{error:#}")),
            });
            hosts
                .channels
                .iter()
                .flatten()
                .for_each(|it| it.send(&finish));
            outcome
        })
    }

    /// `None` for a host that is lost.
    pub fn introduce(&mut self, timeout: Duration) -> Vec<Option<Introduction>> {
        self.step(vec![Some(Order::Introduce); self.channels.len()], timeout)
    }

    /// Gives each host its order, if it has one. A reply is `None` without an order, and from a host
    /// that is lost.
    pub fn ask<T: DeserializeOwned>(&mut self, orders: Vec<Option<Order>>) -> Vec<Option<T>> {
        let longest = orders.iter().flatten().map(Order::time).max();
        self.step(orders, longest.unwrap_or_default() + STEP_TIMEOUT)
    }

    /// Why the host has dropped out, if it has.
    pub fn loss(&self, host: usize) -> Option<&String> {
        self.channels[host].as_ref().err()
    }

    fn step<T: DeserializeOwned>(
        &mut self,
        orders: Vec<Option<Order>>,
        limit: Duration,
    ) -> Vec<Option<T>> {
        for (channel, order) in self.channels.iter().zip(&orders) {
            if let Ok(channel) = channel {
                channel.send(order.as_ref().unwrap_or(&Order::Wait(limit)));
            }
        }
        let deadline = Instant::now() + limit;
        let collect = |(slot, order): (&mut Result<Channel, String>, Option<Order>)| {
            let channel = order.and(slot.as_mut().ok())?;
            let left = deadline.saturating_duration_since(Instant::now());
            let reply = channel.receive(left.max(READING_TIME));
            let cause = |error| match Instant::now() + READING_TIME >= deadline {
                true => format!("it was silent for {limit:.0?}"),
                false => format!("{error}"),
            };
            reply.map_err(|error| *slot = Err(cause(error))).ok()
        };
        self.channels.iter_mut().zip(orders).map(collect).collect()
    }
}
