apiVersion: v2
name: catherd
description: A catherd team, with its servers and workers. PostgreSQL, RabbitMQ and Redis are yours to provide.
version: 0.1.0
appVersion: 0.1.0
